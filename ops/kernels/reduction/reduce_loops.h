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

/// Both are indexed by `Reduce::Kind`.
struct ReduceLoops {
  ReduceLoop along[5];   ///< The lanes share the inputs of one output.
  ReduceLoop across[5];  ///< Each lane has an output. `in_stride` must be 1.
};

}  // namespace stillrun::kernels
