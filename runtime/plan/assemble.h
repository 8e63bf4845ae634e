#pragma once

#include "ops/trace/trace.h"
#include "runtime/plan/environment.h"
#include "runtime/weights/store.h"
#include "stillrun/options.h"

namespace stillrun {

/// Gives the plan a node for each step, its value table and its arena layout.
void assemble(const ops::Trace& trace, const Boundary& boundary, const Options& options, WeightStore& weights,
              Plan& plan);

}  // namespace stillrun
