#pragma once

#include "ops/kernels/product/epilogue.h"

namespace stillrun::kernels {

/// `out[..., m, n] = epilogue(a[..., m, depth] @ b[..., depth, n])` in float32, with no size 0.
/// All three have the rank of `sizes`. The stride of a dimension of size 1 means nothing.
struct Gemm {
  Dims sizes;  ///< Of the output.
  int64_t depth = 0;
  Dims a_strides;           ///< 1 along `depth`, any elsewhere.
  Dims b_strides;           ///< Any.
  Dims out_strides;         ///< 1 along `n`, any elsewhere.
  bool constant_b = false;  ///< `b` is one matrix for the whole batch and every call, so it may be packed.
  Epilogue epilogue;
  Encoding encoding;  ///< Of the panels of a constant `b`.
};

/// Of a constant `b`.
PanelLayout panels_of(const Gemm& work);

/// A constant `b` with fewer columns is not packed into panels.
constexpr int64_t kFewestPanelColumns = 3;

/// The rule on sizes that chooses between this kernel and ATen's BLAS.
bool beats_blas(int64_t n, int64_t depth, bool constant_b);

KernelPtr make_kernel(const Gemm& work, Target target);

}  // namespace stillrun::kernels
