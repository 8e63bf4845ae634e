#pragma once

#include <cstddef>
#include <iosfwd>
#include <string>
#include <vector>

namespace stillrun {

/// What one call does.
struct Report {
  struct Step {
    std::string kernel;            ///< "fallback" for an operator of the third tier.
    std::vector<std::string> ops;  ///< The model's operators that it carries out, each name once.
    std::string output;            ///< Where it writes, and the shape.
  };

  std::vector<Step> steps;                ///< In the order in which they first run.
  size_t arena_bytes = 0;                 ///< The largest arena of any segment.
  size_t live_bytes = 0;                  ///< The most bytes in use at one step: no arena can be smaller.
  std::vector<std::string> fallback_ops;  ///< Each name once.
};

/// Prints a table.
std::ostream& operator<<(std::ostream& out, const Report& report);

}  // namespace stillrun
