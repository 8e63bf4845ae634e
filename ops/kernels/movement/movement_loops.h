#pragma once

#include "ops/kernels/isa.h"

namespace stillrun::kernels {

/// A rectangle to copy, with strides in bytes.
struct CopyPatch {
  const char* in;
  char* out;
  int64_t rows, columns;
  int64_t in_row_stride, in_column_stride, out_row_stride, out_column_stride;
};

using CopyLoop = void (*)(const CopyPatch&);

/// Bags of rows of a table, with indices and starts that have been checked.
struct Bags {
  const float* table;
  const void* indices;
  const void* starts;  ///< Null if each bag has `bag_size` indices.
  float* out;
  int64_t width, row_stride, out_stride;
  int64_t index_count, bag_count, bag_size;
  bool is_mean;
};

using GatherLoop = void (*)(const Bags&, int64_t begin, int64_t end);

/// Runs of adjacent bytes: evenly spaced in the dense operand, and at checked offsets in the table.
struct Runs {
  char* table;
  const int64_t* offsets;
  char* dense;
  int64_t dense_step, count, bytes;
};

/// Outputs `[begin, end)` along the axis of a `Resampling`, each a run of adjacent floats.
struct ResampledRuns {
  const float* in;
  float* out;
  int64_t in_step, out_step, length;
  int64_t begin, end;
  const int64_t *starts, *sources;
  const float* weights;
};

struct MovementLoops {
  CopyLoop copy_runs;        ///< The elements of each row are adjacent on both sides.
  CopyLoop transpose;        ///< Elements of 4 bytes, adjacent down the input's columns and along the output's rows.
  CopyLoop copy_strided[5];  ///< By the base 2 logarithm of the element's bytes.
  GatherLoop gather_int32, gather_int64;
  void (*move_runs[3])(const Runs& runs);  ///< By `Indexing::Mode`.
  void (*resample)(const ResampledRuns& runs);
};

}  // namespace stillrun::kernels
