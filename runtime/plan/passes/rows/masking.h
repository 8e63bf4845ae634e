#pragma once

#include "ops/steps/pointwise.h"
#include "ops/trace/trace.h"
#include "runtime/plan/passes/rows/tokens.h"

namespace stillrun::rows {

/// What a pointwise program needs for one of its values.
struct Formula {
  kernels::Program program;
  ops::Step::Inputs inputs;

  Formula(const ops::Step& step, uint16_t value);
  bool operator==(const Formula& other) const;

  ops::Step into(const TensorView& output) const { return ops::Step(ops::Pointwise(program), inputs, {output}); }
};

/// A pointwise step that gives a constant for each token that a mask drops, as `x * mask` and `masked_fill` do.
struct Masking {
  size_t output;
  float fill;
  Formula is_kept;  ///< Over [text, place], or [place] for one text.
  TokenAxes axes;
  Batch batch;
  std::vector<bool> is_of_the_mask;  ///< By output: it depends on no more than a mask does.
};

/// `is_known_early` tells the operands of which the mask may be made.
std::optional<Masking> masking_of(const ops::Step& step, const ops::Trace& trace,
                                  c10::function_ref<bool(const TensorView&)> is_known_early);

}  // namespace stillrun::rows
