#pragma once

#include "ops/kernels/elementwise.h"

namespace stillrun::kernels {

/// An elementwise operator whose operands after the first are constants.
struct Activation {
  const ElementwiseOp* op = nullptr;
  std::array<float, kMaxArity - 1> constants{};
};

/// What happens to a sum of products before it is stored:
///
///     out = activation(alpha * sum * scale[column] + bias[column] + beta * addend)
///
/// A kernel with an epilogue has five inputs: its two operands, then `scale`, `bias` and `addend`, null if absent.
/// `scale` and `bias` are contiguous. The addend may be the very same elements as the output.
struct Epilogue {
  float alpha = 1;
  bool has_scale = false;
  bool has_bias = false;
  bool has_addend = false;
  float beta = 1;
  Dims addend_strides;  ///< Over the output's sizes: 1 along the columns (if there are several), any elsewhere.
  Activation activation;
};

}  // namespace stillrun::kernels
