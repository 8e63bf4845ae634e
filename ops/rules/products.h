#pragma once

#include "ops/lowering/call.h"
#include "ops/steps/product.h"

namespace stillrun::ops {

/// Emits `alpha * left @ right + bias + beta * addend` for operands of rank 2 or more whose batch axes broadcast.
/// The bias and the addend may be absent. The result is a new contiguous temporary.
TensorView emit_product(Call& call, TensorView left, const TensorView& right, const TensorView& bias = {},
                        const TensorView& addend = {}, Epilogue epilogue = {});

/// Those in which a product takes this constant as its right operand.
std::optional<kernels::PanelLayout> panels_of_matrix(const TensorSpec& right);

}  // namespace stillrun::ops
