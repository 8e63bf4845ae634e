#pragma once

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// Multiplies each run of rows by a constant matrix of its own, in float32. The inputs are the rows, the matrices, and
/// the end of each run as contiguous int32. Rows past the last end give zeros. Throws c10::Error unless the ends rise
/// from 0 to at most `rows`.
struct GroupedGemm {
  int64_t rows = 0, row_stride = 0, out_stride = 0;  ///< Both have stride 1 along their rows.
  PanelLayout matrices;
  Encoding encoding;
};

/// The layout of matrices over [group, depth, column]. If they are evenly spaced columns each is a group, and else a
/// `y`.
PanelLayout grouped_panels(const Dims& sizes, const Dims& strides);

KernelPtr make_kernel(const GroupedGemm& work, Target target);

}  // namespace stillrun::kernels
