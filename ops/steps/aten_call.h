#pragma once

#include <ATen/core/ivalue.h>

#include "ops/step.h"

namespace c10 {
class OperatorHandle;
}

namespace stillrun::ops {

/// An operator of ATen that writes to an argument. The inputs, then the outputs, fill the arguments at `positions`.
struct AtenCall final : Work {
  static constexpr char kKind[] = "aten";

  using Positions = c10::SmallVector<uint8_t, 8>;

  /// It copies the lists among the arguments, which the model may go on to edit.
  AtenCall(std::shared_ptr<const c10::OperatorHandle> op, std::vector<c10::IValue> arguments, Positions positions);

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& /*step*/) const override { return true; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  std::shared_ptr<const c10::OperatorHandle> op;
  std::vector<c10::IValue> arguments;
  Positions positions;
};

}  // namespace stillrun::ops
