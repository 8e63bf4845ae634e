#pragma once

#include <pybind11/pybind11.h>

namespace stillrun {

/// Adds the generator, and the parts of it that recording a decoder needs.
void add_generator(pybind11::module_& module);

}  // namespace stillrun
