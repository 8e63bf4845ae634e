#pragma once

#include "ops/kernels/pointwise/elementwise.h"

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
/// With `gates`, the addend is a factor: it multiplies what comes before it, and `beta` means nothing.
///
/// A kernel with an epilogue has five inputs: its two operands, then `scale`, `bias` and `addend`, null if absent.
/// `scale` and `bias` are contiguous. The addend may be the very same elements as the output.
struct Epilogue {
  float alpha = 1;
  bool has_addend = false;
  float beta = 1;
  Dims addend_strides;  ///< Over the output's sizes: 1 along the columns (if there are several), any elsewhere.
  Activation activation;
  bool gates = false;
};

/// The operands of one call of such a kernel, by name. A convolution's are its images and its weights.
struct EpilogueOperands {
  static constexpr size_t kInputs = 5;  ///< A derived form follows them.

  explicit EpilogueOperands(const Operands& operands)
      : left(static_cast<const float*>(operands.inputs[0])),
        right(static_cast<const float*>(operands.inputs[1])),
        scale(static_cast<const float*>(operands.inputs[2])),
        bias(static_cast<const float*>(operands.inputs[3])),
        addend(static_cast<const float*>(operands.inputs[4])),
        out(static_cast<float*>(operands.outputs[0])),
        scratch(reinterpret_cast<float*>(operands.scratch)) {}

  const float *left, *right, *scale, *bias, *addend;
  float *out, *scratch;
};

}  // namespace stillrun::kernels
