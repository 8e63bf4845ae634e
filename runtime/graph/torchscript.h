#pragma once

// All that the runtime knows of TorchScript. The headers of `torch::jit` stay behind this one.

#include <filesystem>

#include "runtime/graph/graph.h"

namespace torch::jit {
struct Function;
struct Module;
}  // namespace torch::jit

namespace stillrun {

/// Each gives a module that shares nothing with its source.
ObjectPtr copy_module(const torch::jit::Module& module);
ObjectPtr load_module(const std::filesystem::path& path);
ObjectPtr module_calling(torch::jit::Function& function);

/// A graph for each public method, with all calls inlined and forks run on the spot, as in eager.
std::vector<Graph> import_methods(const ObjectPtr& module);

/// The operator that copies a tensor, a list or a dict.
std::shared_ptr<const ops::Operator> copy_operator();

}  // namespace stillrun
