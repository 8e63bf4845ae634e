#pragma once

#include "ops/kernels/movement/movement.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// Rows of a table, reduced in bags.
struct Gather final : Work {
  static constexpr char kKind[] = "gather";

  /// The starts of the bags are present if `bag_size` is 0.
  enum Input : uint8_t { kTable, kIndices, kStarts };

  Gather(kernels::Gather::Kind reduction, int64_t bag_size) : Work(kKind), reduction(reduction), bag_size(bag_size) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  kernels::Gather::Kind reduction;
  int64_t bag_size;
};

}  // namespace stillrun::ops
