#pragma once

#include <pybind11/pybind11.h>

namespace stillrun {

/// Adds what a step of decoding does around its graph. The weights have emptied the CPU's caches by then, so each
/// operator of PyTorch would take tens of microseconds.
void add_decoding(pybind11::module_& module);

}  // namespace stillrun
