#pragma once

// Finds the overloads of ATen that write into given memory.

#include <ATen/core/function_schema.h>

namespace c10 {
class OperatorHandle;
}

namespace stillrun::ops {

/// An overload that returns one new tensor, and the overload that writes to `out`.
struct AtenOverloads {
  std::shared_ptr<const c10::OperatorHandle> functional, out;
};

/// The overloads of the operator `name` with the argument types of `schema`. Declines if there are none.
const AtenOverloads& find_overloads(const std::string& name, const c10::FunctionSchema& schema);

/// The names, without "aten::", of the operators that ATen tags as pointwise and that have an `out` overload.
std::vector<std::string> pointwise_aten_operators();

}  // namespace stillrun::ops
