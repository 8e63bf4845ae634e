#pragma once

// What each call in a graph may do, and the fallback that carries it out.

#include <memory>

#include "ops/lowering/operator.h"

namespace c10 {
class OperatorHandle;
}

namespace stillrun {

using OperatorPtr = std::shared_ptr<const ops::Operator>;

/// One overload of c10's dispatcher.
ops::Operator dispatched_operator(const c10::OperatorHandle& handle);

/// Sets the schema, and reads from it what a call may do to each of its `inputs`. The schema of one of PyTorch's own
/// operators must live for ever.
void describe_by_schema(ops::Operator& op, const c10::FunctionSchema& schema, size_t inputs);

// These make a container of `count` values, or take one apart. A dict takes keys and values in turn.
ops::Operator list_operator(const c10::TypePtr& element, size_t count);
ops::Operator dict_operator(const c10::TypePtr& type, size_t count);
ops::Operator tuple_operator(const c10::TypePtr& type, size_t count);
ops::Operator unpack_operator(c10::Symbol name, size_t count);

/// Of a tensor, a list or a dict.
ops::Operator copy_operator();

inline OperatorPtr share(ops::Operator op) {
  return std::make_shared<const ops::Operator>(std::move(op));
}

/// Throws what Python sees as an exception of that class, such as "builtins.ValueError". The adapter defines it, since
/// the exception must pass through TorchScript's interpreter.
[[noreturn]] void raise_in_python(const std::string& python_class, const std::string& message);

}  // namespace stillrun
