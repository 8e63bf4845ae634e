#pragma once

// The second tier: ATen computes, into planned memory.

#include "ops/call.h"

namespace c10 {
class OperatorHandle;
}

namespace stillrun::ops {

/// An overload that returns one new tensor, and its twin that writes to `out`.
struct AtenOverloads {
  std::shared_ptr<const c10::OperatorHandle> functional, out;
};

/// The overloads of the operator `name` with the argument types of `schema`. Declines if there are none.
const AtenOverloads& find_overloads(const std::string& name, const c10::FunctionSchema& schema);

/// The names, without "aten::", of the operators that ATen tags as pointwise and that have an `out` overload.
std::vector<std::string> pointwise_aten_operators();

/// The result's dtype, learnt by calling the operator on tensors of one element, which also runs its checks of dtypes.
c10::ScalarType probe_dtype(const AtenOverloads& overloads, Stack arguments, Builder& builder);

/// Emits a call of the `out` overload into a new temporary.
TensorView emit_aten(Builder& builder, const AtenOverloads& overloads, Stack arguments, const TensorSpec& result);

/// Emits ATen's conversion of a view to the dtype of a new temporary.
TensorView emit_cast(Builder& builder, const TensorView& source, const TensorSpec& result);

}  // namespace stillrun::ops
