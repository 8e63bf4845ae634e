#pragma once

#include "ops/trace/step.h"

namespace stillrun::ops {

/// The product of each run of rows with a constant matrix of its own, as a mixture of experts has them.
struct GroupedProduct final : Work {
  static constexpr char kKind[] = "grouped_product";

  enum Input : uint8_t { kRows, kMatrices, kEnds };

  GroupedProduct() : Work(kKind) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;
};

}  // namespace stillrun::ops
