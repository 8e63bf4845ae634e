#pragma once

#include <torch/csrc/jit/api/module.h>

namespace stillrun {

torch::jit::Module empty_module(const std::string& name);

/// The graph takes `self` first, which the schema leaves out.
void add_method(const torch::jit::Module& module, const std::shared_ptr<torch::jit::Graph>& graph,
                const c10::FunctionSchema& schema);

}  // namespace stillrun
