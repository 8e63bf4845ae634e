#pragma once

// Products on Intel's AMX, whose registers are *tiles* of 16 rows of 16 words. Sixteen lines of a panel are a right
// operand as they lie.

#include "ops/kernels/quantized/quantized_loops.h"

namespace stillrun::kernels {

constexpr int kAmxSide = 16;

/// Two tiles of rows share each load of two panels.
constexpr int kAmxRows = 2 * kAmxSide;

/// `out = a @ b`, where the depth counts words: pairs of bfloat16, or four bytes. `out` takes whole panels.
///
/// AMX also reads and writes whole tiles of rows, and needs a depth of at least one tile. If the depth ends within a
/// tile, then that tile is the last 16 words of `b`, and `a` has zeros before its own last words to match.
struct WordProduct {
  const float* a;
  int64_t rows, a_stride;
  const float* b;
  int64_t columns, panel_stride;
  int64_t depth;
  float* out;
  int64_t out_stride;
  bool accumulates = false;  ///< For bfloat16.
};

/// What turns sums of bytes into floats, as in a `QuantizedStrip`.
struct ByteScales {
  int64_t group;  ///< In words: whole tiles, or the whole depth.
  const QuantParams* const* rows;
  float gain;
  const float* sums;
  int64_t sums_stride;
};

struct AmxLoops {
  /// Each task starts and ends with these, since other libraries on its thread may configure the tiles otherwise.
  void (*configure)();
  void (*release)();

  void (*multiply_bfloat16)(const WordProduct& product);
  void (*multiply_bytes)(const WordProduct& product, const ByteScales& scales);

  bool is_modelled;  ///< It needs no CPU with AMX, and is for tests.
};

}  // namespace stillrun::kernels
