#pragma once

#include <cstddef>
#include <iosfwd>
#include <string>
#include <vector>

namespace stillrun {

/// What one call does. The fields stay from release to release, but the names of kernels and the wording may change.
struct Report {
  struct Step {
    std::string kernel;               ///< "fallback" for an operator of the third tier.
    std::vector<std::string> ops;     ///< The model's operators that it carries out, each name once.
    std::vector<std::string> inputs;  ///< The dtype and shape of each tensor that it reads.
    std::string output;               ///< Where it writes, and the dtype and shape.
    std::string source;               ///< The file and line of its first operator, if the model knows them.
    std::string reason;               ///< For a fallback or a call of ATen, why the fast path declined.
    double microseconds = 0;          ///< From `profile`: the mean for a call, over all the trips of a loop.
    double share = 0;                 ///< From `profile`: of the time of all the steps, from 0 to 1.
    std::string precision;    ///< The format of the weight that it multiplies or looks up, or else its result's dtype.
    bool skips_rows = false;  ///< It computes only the rows that a `live_rows` step has listed, if that lists fewer.
  };

  /// A part of the arena, and the steps over which it is in use.
  struct Block {
    size_t offset = 0, bytes = 0;
    size_t first_step = 0, last_step = 0;
  };

  std::vector<Step> steps;  ///< In the order in which they first run.
  std::vector<Block> blocks;
  size_t arena_bytes = 0;                 ///< The largest arena of any segment.
  size_t live_bytes = 0;                  ///< The most bytes in use at one step: no arena can be smaller.
  std::vector<std::string> fallback_ops;  ///< Each name once.
};

/// Prints a table.
std::ostream& operator<<(std::ostream& out, const Report& report);

}  // namespace stillrun
