#pragma once

#include "ops/kernels/loop_nest.h"
#include "ops/kernels/product/gemm.h"

// The kernels among which `gemm.cpp` chooses.
namespace stillrun::kernels {

/// A `Gemm` with as much of the batch as the strides allow folded into its rows.
struct GemmLoops {
  /// The operands of each loop. `kColumn` counts columns, for the epilogue's scale and bias.
  enum Operand : size_t { kA, kB, kOut, kAddend, kColumn };

  LoopNest batch;
  LoopNest::Loop rows, columns;
  int64_t depth;
  int64_t b_depth_stride;
  LoopNest all_rows;  ///< The batch and the rows together, in their own order.
};

/// Multiplies register tiles by panels of `b`.
KernelPtr make_tiled_gemm(GemmLoops loops, const Gemm& work, Target target);

/// Takes a dot product for each output. Unless `b` is constant, it must have stride 1 along the depth.
KernelPtr make_dot_gemm(GemmLoops loops, const Gemm& work, Target target);

}  // namespace stillrun::kernels
