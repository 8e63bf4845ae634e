#pragma once

#include <ATen/core/ivalue.h>

#include "ops/trace/step.h"

namespace c10 {
class OperatorHandle;
}

namespace stillrun::ops {

/// An operator of ATen. The inputs, then the outputs, fill the arguments at `positions`. If there are positions for the
/// inputs alone, the operator returns its results, and they are copied to the outputs.
struct AtenCall final : Work {
  static constexpr char kKind[] = "aten";

  struct Position {
    int argument = 0;
    int item = -1;  ///< Within that, if it is a list.
  };
  using Positions = c10::SmallVector<Position, 4>;

  /// It copies the lists among the arguments, which the model may go on to edit.
  AtenCall(std::shared_ptr<const c10::OperatorHandle> op, std::vector<c10::IValue> arguments, Positions positions);

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& /*step*/) const override { return true; }
  std::string_view why_in_aten() const override { return declined; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  std::shared_ptr<const c10::OperatorHandle> op;
  std::vector<c10::IValue> arguments;
  Positions positions;
  std::string declined;
};

}  // namespace stillrun::ops
