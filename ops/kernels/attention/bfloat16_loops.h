#pragma once

#include "ops/kernels/quantized/amx_loops.h"

namespace stillrun::kernels {

/// For products of two operands that are both rounded as they come. Only a CPU that multiplies bfloat16 may run them.
struct BFloat16Loops {
  /// Pairs the neighbours in each row. Each takes so many words, and ends with zeros.
  void (*round_rows)(const Matrix& rows, float* to, int64_t words);

  /// Pairs each even row with the next, into so many lines of panels. Missing rows are zeros.
  void (*pair_rows)(const Matrix& rows, int64_t lines, float* panels, int64_t panel_stride);

  /// On vectors. The columns are whole ones.
  void (*multiply)(const WordProduct& product);
};

}  // namespace stillrun::kernels
