#pragma once

#include "ops/kernels/attention/attention_loops.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// Each operand has the axes batch, head, position and feature.
struct Attention final : Work {
  static constexpr char kKind[] = "attention";

  /// The mask is added to the scores, and the flags say where `hiding` applies. Either may be absent.
  enum Input : uint8_t { kQuery, kKey, kValue, kMask, kFlags, kPicks };

  explicit Attention(float scale) : Work(kKind), scale(scale) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_raise() const override { return picks; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  float scale;
  kernels::Hiding hiding{};
  bool picks = false;  ///< It has that input: for each row of the batch, the row of the keys and values that it reads.
  bool causal = false;
  bool blind_gives_nan = false;  ///< For a query that sees no key, as `softmax` does.
  bool may_round = false;        ///< Its operands, to bfloat16.
};

}  // namespace stillrun::ops
