#pragma once

// What Python needs to calibrate a model, and to say how its weights are rounded.

#include <pybind11/pybind11.h>

#include "runtime/engine/engine.h"
#include "runtime/support/settings.h"
#include "runtime/weights/quantize.h"

namespace stillrun {

void add_quant_spec(pybind11::module_& module);

/// An engine with the same program and options, but for `settings`.
std::shared_ptr<Engine> quantized(const Engine& engine, const Settings& settings, std::span<const QuantSpec> specs);

/// The tensors among the program's attributes, by their dotted paths. Their elements must not be read.
std::vector<std::pair<std::string, at::Tensor>> named_tensors(const Engine& engine);

}  // namespace stillrun
