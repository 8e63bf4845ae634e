#pragma once

// What each call in a graph may do, and the fallback that carries it out.

#include <memory>

#include "ops/operator.h"

namespace torch::jit {
struct Node;
}

namespace stillrun {

using OperatorPtr = std::shared_ptr<const ops::Operator>;

/// For a node of TorchScript that is a call.
OperatorPtr operator_of(torch::jit::Node* node);

// For the calls that we add to a graph ourselves.
OperatorPtr pack_tuple_operator(size_t count);
OperatorPtr unpack_tuple_operator(size_t count);
OperatorPtr copy_operator();                                      ///< Of a tensor, a list or a dict.
OperatorPtr completed_future_operator(const c10::TypePtr& type);  ///< Of a value of that type.

}  // namespace stillrun
