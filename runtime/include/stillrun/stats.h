#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace stillrun {

/// What a model has done since it was made, and the memory that it holds now.
struct Stats {
  uint64_t calls = 0;        ///< That reached the model: those with arguments of the wrong type do not count.
  uint64_t plan_hits = 0;    ///< A call needs one plan for each segment that it runs.
  uint64_t plan_misses = 0;  ///< Each made a plan.

  size_t plans = 0;         ///< In the cache.
  size_t plan_bytes = 0;    ///< An estimate.
  size_t arena_bytes = 0;   ///< Of all frames, as of the last call that each served.
  size_t weight_bytes = 0;  ///< Of the constants, in each form that is held.

  std::string precision;  ///< That which was asked for, or else the narrowest format of the weights.
};

}  // namespace stillrun
