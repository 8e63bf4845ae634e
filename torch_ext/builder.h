#pragma once

#include <pybind11/pybind11.h>

namespace stillrun {

/// Adds `ProgramBuilder` and `Program`. In Python a value is its number, and a type is its annotation.
void add_builder(pybind11::module_& module);

}  // namespace stillrun
