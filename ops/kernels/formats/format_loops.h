#pragma once

#include "ops/kernels/formats/encoding.h"
#include "ops/kernels/isa.h"

namespace stillrun::kernels {

/// Writes steps `[begin, end)` of one panel as float32. Both are multiples of `kDepthUnit`.
using WidenLoop = void (*)(const float* panel, const PanelParts& parts, int64_t begin, int64_t end, float* to);

struct FormatLoops {
  WidenLoop widen[5];  ///< By `Format`, and null for Float32.

  /// Writes the lines of Int8 that so many blocks of Int4 stand for.
  void (*expand_nibbles)(const float* panel, int64_t blocks, float* to);

  /// Writes a line with minus the sum of each column's bytes, as int32, over so many lines of Int8.
  void (*sum_bytes)(const float* lines, int64_t count, float* to);
};

}  // namespace stillrun::kernels
