#pragma once

#include <pybind11/pybind11.h>

namespace stillrun {

/// Adds what Python needs to own packed weights, and to say how they are rounded.
void add_weights(pybind11::module_& module);

}  // namespace stillrun
