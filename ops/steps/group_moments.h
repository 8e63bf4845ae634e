#pragma once

#include "ops/trace/step.h"

namespace stillrun::ops {

/// From samples over [sample, channel, pixel], the factor and the shift of a group norm, each over [sample, channel].
struct GroupMoments final : Work {
  static constexpr char kKind[] = "group_moments";

  /// The weight and the bias may be absent.
  enum Input : uint8_t { kSamples, kWeight, kBias };

  GroupMoments(int64_t groups, double epsilon) : Work(kKind), groups(groups), epsilon(epsilon) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_raise() const override { return false; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  int64_t groups;
  double epsilon;
};

}  // namespace stillrun::ops
