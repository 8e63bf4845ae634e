#pragma once

#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

namespace stillrun {

/// The tensors and numbers that a method takes and gives, each in the order of a walk through their containers.
struct Leaves {
  struct Leaf {
    /// Its path, such as "input_ids" or "hidden_states.0". That of a result that is one tensor is "".
    std::string name;
    c10::ScalarType dtype = c10::ScalarType::Undefined;  ///< Undefined for a string.
    std::vector<int64_t> shape;                          ///< -1 for a size that may vary.
  };

  std::vector<Leaf> arguments, results;
};

}  // namespace stillrun
