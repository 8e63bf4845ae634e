#pragma once

#include "ops/kernels/convolution/convolution.h"
#include "ops/kernels/product/gemm.h"
#include "ops/kernels/quantized/activation_format.h"

// Products and convolutions whose left operand is quantized. The strides of quantized activations count values. They
// are one kernel: the rows of a product are the pixels of a convolution by a window of one tap.
namespace stillrun::kernels {

/// Whether its rows take at most three loops. Those of `a` are taken to be dense.
bool can_take_quantized(const Gemm& work);

KernelPtr make_quantized_kernel(const Gemm& work, const OperandFormats& formats, Target target);

/// It is not transposed.
KernelPtr make_quantized_kernel(const Convolution& work, const OperandFormats& formats, Target target);

}  // namespace stillrun::kernels
