#pragma once

#include "ops/lowering/call.h"
#include "ops/steps/reduce.h"

namespace stillrun::ops {

/// Emits the reduction of a float32 view over `axes`, or over all if there are none, to a new contiguous temporary.
TensorView emit_reduction(Builder& builder, kernels::Reduce::Kind kind, const TensorView& x, c10::IntArrayRef axes,
                          bool keep_axes);

}  // namespace stillrun::ops
