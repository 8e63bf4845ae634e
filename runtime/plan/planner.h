#pragma once

#include "runtime/plan/plan.h"
#include "runtime/weights/store.h"
#include "stillrun/options.h"

namespace stillrun {

/// Plans the segment that starts at `start`, for the values now in `registers`.
std::shared_ptr<const Plan> make_plan(const Code& code, Position start, const c10::IValue* registers, int threads,
                                      const Options& options, WeightStore& weights);

}  // namespace stillrun
