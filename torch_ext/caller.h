#pragma once

#include <torch/csrc/utils/pybind.h>

#include "runtime/engine/engine.h"

namespace stillrun {

/// Adds `Caller`, the Python type whose instances call one method of a model. It is written on CPython's own API,
/// since pybind11's dispatch would take as long as a small model.
void add_caller_type(pybind11::module_& module);

/// Points an instance of `Caller`, or of a subclass, at a method. Calling it raises if the model has none of that name.
void bind_caller(pybind11::handle caller, std::shared_ptr<const Engine> engine, const std::string& method);

/// Sends later calls to the instance's Python method `_call_slowly`, where calls go anyway while TorchScript traces:
/// all of them, or only those that do not give as many arguments as the method has.
void divert_caller(pybind11::handle caller, bool all);

/// Runs Python's signal handlers, and throws what they raise.
void check_signals();

/// The values of a method's arguments, from those of a Python call. `keywords` may be null.
c10::SmallVector<c10::IValue, 8> to_arguments(const Method& method, PyObject* positional, PyObject* keywords);

}  // namespace stillrun
