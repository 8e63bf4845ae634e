#pragma once

#include "ops/trace/step.h"

namespace stillrun::ops {

/// From the input to the output, which have one shape and dtype.
struct Copy final : Work {
  static constexpr char kKind[] = "copy";

  Copy() : Work(kKind) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& /*step*/) const override { return true; }
  bool may_raise() const override { return false; }
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;
};

}  // namespace stillrun::ops
