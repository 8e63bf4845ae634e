#pragma once

#include "ops/trace.h"

namespace stillrun::ops {

/// The kernel that carries out a step, or null for the ends of a loop. `headers` counts the tensor headers that
/// the plan's kernels need of a frame.
kernels::KernelPtr lower(const Step& step, const Trace& trace, kernels::Target target, size_t& headers);

/// Whether our own product kernel may pack this right operand once for all calls.
bool is_packable(const TensorView& right, const Trace& trace);

}  // namespace stillrun::ops
