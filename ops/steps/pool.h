#pragma once

#include "ops/kernels/convolution/pool.h"
#include "ops/steps/sliding.h"

namespace stillrun::ops {

/// Of a batch of images.
struct Pool final : Work {
  static constexpr char kKind[] = "pool";

  Pool(kernels::Pool::Kind reduction, const Sliding& sliding) : Work(kKind), reduction(reduction), sliding(sliding) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_raise() const override { return false; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  kernels::Pool::Kind reduction;
  Sliding sliding;
};

}  // namespace stillrun::ops
