#pragma once

#include <stdexcept>

namespace stillrun {

/// The call lies outside what the model was captured for, as a size may. The message names the input.
struct GuardError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The same for a value that the model found inside a tensor. What it wrote until then stays written.
struct DataGuardError : GuardError {
  using GuardError::GuardError;
};

}  // namespace stillrun
