#pragma once

#include "ops/kernels/reduction/reduce.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// Of the input's last axis.
struct Reduce final : Work {
  static constexpr char kKind[] = "reduce";

  explicit Reduce(kernels::Reduce::Kind reduction) : Work(kKind), reduction(reduction) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& /*step*/) const override { return true; }
  bool may_raise() const override { return false; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  kernels::Reduce::Kind reduction;
};

}  // namespace stillrun::ops
