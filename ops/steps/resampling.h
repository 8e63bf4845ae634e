#pragma once

#include "ops/kernels/movement/resampling.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// Resizes `axis`. Its vectors run along `inner`.
struct Resampling final : Work {
  static constexpr char kKind[] = "resampling";

  Resampling(int64_t axis, int64_t inner, kernels::Taps taps)
      : Work(kKind), axis(axis), inner(inner), taps(std::move(taps)) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_raise() const override { return false; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  int64_t axis, inner;
  kernels::Taps taps;
};

}  // namespace stillrun::ops
