#pragma once

#include "ops/step.h"

namespace stillrun::ops {

/// Each operand has the axes batch, head, position and feature.
struct Attention final : Work {
  static constexpr char kKind[] = "attention";

  /// The mask may be absent. It is added to the scores.
  enum Input : uint8_t { kQuery, kKey, kValue, kMask };

  explicit Attention(float scale) : Work(kKind), scale(scale) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_raise() const override { return false; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  float scale;
  bool causal = false;
  bool blind_gives_nan = false;  ///< For a query that sees no key, as `softmax` does.
};

}  // namespace stillrun::ops
