#pragma once

#include "ops/kernels/isa.h"

namespace stillrun::kernels {

/// `count` outputs, each of which reduces `length` inputs.
struct ReduceRun {
  const float* in;
  float* out;
  int64_t count, in_stride, out_stride;
  int64_t length, stride;
};

using ReduceLoop = void (*)(const ReduceRun&);

/// Of the distances of some values from an origin.
struct Moments {
  double sum, squares;
};

/// Adds those of `count` values that were measured from an origin `shift` further on.
static constexpr void add_to(Moments& total, const Moments& part, int64_t count, double shift) {
  const double moved = static_cast<double>(count) * shift;
  total.sum += part.sum + moved;
  total.squares += part.squares + shift * (2 * part.sum + moved);
}

/// Channels-last pixels, and for each channel an origin and the moments to add to.
struct MomentBlock {
  const float *pixels, *origins;
  int64_t count, stride, channels;
  Moments* moments;
};

struct ReduceLoops {
  void (*add_moments)(const MomentBlock& block);

  // Both are indexed by `Reduce::Kind`.
  ReduceLoop along[5];   ///< The lanes share the inputs of one output.
  ReduceLoop across[5];  ///< Each lane has an output. `in_stride` must be 1.
};

}  // namespace stillrun::kernels
