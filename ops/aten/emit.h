#pragma once

// The second tier: ATen computes, into planned memory.

#include "ops/aten/overloads.h"
#include "ops/lowering/call.h"

namespace stillrun::ops {

/// The result's dtype, learnt by calling the operator on tensors of one element, which also runs its checks of dtypes.
c10::ScalarType probe_dtype(const AtenOverloads& overloads, Stack arguments, Builder& builder);

/// Emits a call of the `out` overload into a new temporary.
TensorView emit_aten(Builder& builder, const AtenOverloads& overloads, Stack arguments, const TensorSpec& result);

/// Emits ATen's conversion of a view to the dtype of a new temporary.
TensorView emit_cast(Builder& builder, const TensorView& source, const TensorSpec& result);

}  // namespace stillrun::ops
