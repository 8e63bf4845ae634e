#include "ops/kernels/product/gemm.h"

#include <algorithm>

#include "ops/kernels/product/gemm_kernels.h"

namespace stillrun::kernels {
namespace {

GemmLoops fold_batch(const Gemm& work) {
  const size_t row_dim = work.sizes.size() - 2, column_dim = row_dim + 1;
  Dims zeros = work.sizes;
  std::ranges::fill(zeros, 0);
  Dims b_strides = work.constant_b ? zeros : work.b_strides;
  b_strides[row_dim] = 0;
  const Dims& addend_strides = work.epilogue.has_addend ? work.epilogue.addend_strides : zeros;
  const std::array<const int64_t*, 5> strides{work.a_strides.data(), b_strides.data(), work.out_strides.data(),
                                              addend_strides.data(), zeros.data()};

  LoopNest all_rows({work.sizes.data(), column_dim}, strides);
  all_rows.coalesce();
  GemmLoops loops{.batch = all_rows,
                  .rows = {1, {0, 0, 0, 0, 0}},
                  .columns = {work.sizes[column_dim], {0, work.b_strides[column_dim], 1, 1, 1}},
                  .depth = work.depth,
                  .b_depth_stride = work.depth == 1 ? 1 : work.b_strides[row_dim],
                  .all_rows = all_rows};

  // Any loop that leaves `b` in place can be the rows, and the longest fills the tiles best.
  std::optional<size_t> longest;
  const std::span<const LoopNest::Loop> candidates = loops.batch.loops();
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i].strides[GemmLoops::kB] == 0 && (!longest || candidates[i].size >= candidates[*longest].size)) {
      longest = i;
    }
  }
  if (longest) {
    loops.rows = loops.batch.take(*longest);
  }
  return loops;
}

/// One or two columns would leave most lanes of a tile idle, and two rows do not repay transposing `b`.
bool prefers_dots(const GemmLoops& loops, bool constant_b) {
  if (constant_b) {
    return loops.columns.size < kFewestPanelColumns;
  }
  return loops.b_depth_stride == 1 && (loops.columns.size <= 2 || (loops.rows.size <= 2 && loops.depth >= 16));
}

}  // namespace

bool beats_blas(int64_t n, int64_t depth, bool constant_b) {
  // Measured against MKL with AVX2, on one and two threads. BLAS packs `b` on every call, so prepacked weights win at
  // every size. Otherwise our lead is the cost of its call, which is gone once `b` outgrows some 128 KB.
  return constant_b || n * depth <= 32 * 1024;
}

PanelLayout panels_of(const Gemm& work) {
  return PanelLayout::of_matrix(work.depth, work.sizes.back(), work.b_strides.end()[-2], work.b_strides.back());
}

KernelPtr make_kernel(const Gemm& work, Target target) {
  GemmLoops loops = fold_batch(work);
  const auto make = prefers_dots(loops, work.constant_b) ? make_dot_gemm : make_tiled_gemm;
  return make(std::move(loops), work, target);
}

}  // namespace stillrun::kernels
