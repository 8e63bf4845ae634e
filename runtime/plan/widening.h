#pragma once

#include "ops/lowering/call.h"
#include "runtime/weights/store.h"

namespace stillrun {

/// Has the rule of a call on bfloat16 or float16 tensors compute in float32, for a model whose weights are halves.
///
/// Each result is rounded to eager's dtype by a step of its own, and keeps the unrounded tensor as its float32 copy.
/// The next such call reads that copy, so most of those steps die unread. Gives false, having done nothing, if the call
/// is better left as it is.
bool call_in_float32(ops::Call& call, WeightStore& weights);

}  // namespace stillrun
