#pragma once

#include <torch/csrc/jit/ir/scope.h>

#include <string>

namespace stillrun {

/// "file:line" in the user's code for a node of TorchScript, or "" if that is unknown. A line inside PyTorch's own
/// layers counts only if there is no other. `callers` is null unless the node was inlined.
std::string find_origin(const torch::jit::SourceRange& range, const torch::jit::InlinedCallStackPtr& callers);

}  // namespace stillrun
