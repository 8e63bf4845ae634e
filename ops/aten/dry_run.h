// Learns what an operator gives by running it once, while planning, on stand-ins that have memory.
#pragma once

#include "ops/lowering/call.h"

namespace stillrun::ops {

/// The layout of the first result. It declines where eager's checks of dtypes and shapes fail. Integers are zeros, and
/// floats are left undefined, so that a large table costs nothing.
TensorSpec dry_run_layout(Call& call);

/// The rule for any operator whose results' shapes follow from its inputs' shapes: ATen computes them within the plan,
/// and they are copied to the arena. `reason` says why the operator's own kernel did not take the call, if it has one.
void call_within_plan(Call& call, std::string reason);

}  // namespace stillrun::ops
