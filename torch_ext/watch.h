#pragma once

// What tells on each call whether a module has changed. In Python that would take longer than a small model does.

#include <pybind11/pybind11.h>

namespace stillrun {

/// Adds `AttributeWatch`, which sees an edit to a dict, a list, a variable of a closure or an array.
void add_attribute_watch(pybind11::module_& module);

/// Adds `WriteWatch`, which sees that a tensor may have been written, by any route within PyTorch.
void add_write_watch(pybind11::module_& module);

}  // namespace stillrun
