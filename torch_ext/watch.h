#pragma once

#include <pybind11/pybind11.h>

namespace stillrun {

/// Adds `Watch`, which tells on each call whether a module has changed. In Python that would take longer than a small
/// model does.
void add_watch(pybind11::module_& module);

}  // namespace stillrun
