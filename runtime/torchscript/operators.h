#pragma once

// TorchScript's own operators: those on numbers, strings and containers, and what only its interpreter can run.

#include "runtime/program/operators.h"

namespace torch::jit {
struct Node;
}

namespace stillrun {

/// For a node that is a call.
ops::Operator operator_of(torch::jit::Node* node);

/// Gives a future that holds its input, which has that type.
ops::Operator completed_future_operator(const c10::TypePtr& type);

// The kinds of node that mark the inside of a `with` block. Each takes the context manager.

inline c10::Symbol entered_mark() {
  return c10::Symbol::fromQualString("stillrun::entered");
}

inline c10::Symbol leaving_mark() {
  return c10::Symbol::fromQualString("stillrun::leaving");
}

}  // namespace stillrun
