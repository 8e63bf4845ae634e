#pragma once

#include "ops/kernels/coded/coding.h"
#include "ops/kernels/convolution/convolution.h"
#include "ops/kernels/product/gemm.h"

// Products and convolutions whose left operand is codes. The strides of codes count codes. They are one kernel: the
// rows of a product are the pixels of a convolution by a window of one tap.
namespace stillrun::kernels {

/// Whether its rows take at most three loops. Those of `a` are taken to be dense.
bool can_take_codes(const Gemm& work);

KernelPtr make_coded_kernel(const Gemm& work, const Codings& codings, Target target);

/// It is not transposed.
KernelPtr make_coded_kernel(const Convolution& work, const Codings& codings, Target target);

}  // namespace stillrun::kernels
