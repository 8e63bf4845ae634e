#pragma once

#include <pybind11/pybind11.h>

namespace stillrun {

/// Adds `profiled(work, on_function, on_builtin)`, which tells what code `work` runs on this thread.
///
/// Before a function first runs, `on_function` gets its code and its globals, and says whether to look inside its
/// calls. `on_builtin` gets each function of C. Either may raise, and so prevent the call.
///
/// Python is half as fast meanwhile, but not within `unprofiled(work, *arguments)`, of which nothing is told.
void add_profile(pybind11::module_& module);

}  // namespace stillrun
