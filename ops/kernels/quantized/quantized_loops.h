#pragma once

// The inner loops on quantized activations: unsigned bytes with a scale, or in bfloat16.

#include "ops/kernels/product/tile.h"

namespace stillrun::kernels {

/// A byte stands for `(byte - zero) * scale`. No byte can be NaN, so the scale is that if any value was not finite.
struct QuantParams {
  float scale;
  int32_t zero;
};

/// The finest that takes `[low, high]`, which holds 0, to the bytes from 0 to `top`.
static inline QuantParams scale_for(float low, float high, float top) {
  constexpr float kLeastNormal = 0x1p-126F;
  const float exact = high / top - low / top, scale = exact < kLeastNormal ? kLeastNormal : exact;
  const float zero = 0.5F - low / scale;
  return {scale, zero < top ? static_cast<int32_t>(zero) : zero > 0 ? static_cast<int32_t>(top) : 0};
}

/// Several tasks may do this to one scale.
static inline void spoil(QuantParams& scale) {
  float nan = __builtin_nanf("");
  __atomic_store(&scale.scale, &nan, __ATOMIC_RELAXED);
}

/// Reads a scale that another task may be spoiling.
static inline QuantParams load_scale(const QuantParams& shared) {
  QuantParams scale{.zero = shared.zero};
  __atomic_load(&shared.scale, &scale.scale, __ATOMIC_RELAXED);
  return scale;
}

/// What a scale that was fixed beforehand has cut off the values of one sample, in steps of that scale. The sum is of
/// integers, so it does not depend on the order in which tasks add to it.
struct Clipping {
  uint64_t squares = 0;
  float below = 0, above = 0;  ///< The most.
};

/// How a tile multiplies a word of activations by a word of weights. No way saturates.
enum class Dot : uint8_t {
  Widened,    ///< Through 16 bits, on any CPU.
  SevenBits,  ///< x86 adds pairs of products in 16 bits, which hold them only if the quantized activations have 7 bits.
  Vnni,
  Signed,  ///< Arm multiplies signed bytes, so the tile takes 128 from each byte, and from its zero.
  BFloat16,
};

static constexpr int32_t bias_of_bytes(Dot dot) {
  return dot == Dot::Signed ? 128 : 0;
}

/// So few rows wait for memory. Their tiles read eight panels at once, which on Intel's CPUs is a third faster than
/// one.
constexpr int kStreamingRows = 2;

/// A `Strip` whose `a` and `b` are words of activations and of weights. Its `scale` and `bias` fill whole vectors, and
/// take in the weights' scales and alpha.
struct QuantizedStrip : Strip {
  /// Each group has `segment_count` segments of its own, and a scale for each row.
  int64_t groups;
  bool reads_nibbles;  ///< `b` is Int4 as it lies, and each segment is whole runs. For `stream`, or `kStreamingRows`
                       ///< rows.
  const QuantParams* a_scales[kTileRows];
  float a_gain;  ///< A power of two by which those are multiplied, so that a sum times a huge scale stays finite.

  /// A line for each panel and group: minus the sum of each column's bytes. Null if no zero needs them.
  const float* sums;
  int64_t sums_stride;

  /// Unless null, the addend is bytes, each column of which is multiplied by one of these.
  const float* decode;
  const QuantParams* addend_scales[kTileRows];

  /// Unless null, the output is bytes: `value * encode[column] + out_zero`, up to `out_top`.
  const float* encode;
  float out_zero, out_top;
  QuantParams* out_scales[kTileRows];

  /// Unless null, it has an entry for each of the output's scales, from `first_out_scale` on.
  Clipping* clipping;
  const QuantParams* first_out_scale;
  bool is_rectified;   ///< What lies below 0 is meant to be cut off.
  float widened_from;  ///< Unless 0, the scale that `encode` is for. Each row has its own scale and zero instead.
};

/// So many rows, as a batch of steps has them, can share one pass over the weights.
constexpr int kMostStreamedRows = 16;

/// The rows for `stream`. The places after the last hold one of them again.
struct StreamedRows {
  const float* a[kMostStreamedRows];
  const QuantParams* a_scales[kMostStreamedRows];
};

/// Rows of adjacent floats that are to be quantized.
struct FloatRows {
  const float* data;
  int64_t count, stride, width;
  const float* factors;  ///< For each column, in whole vectors, or null.
  uint8_t* quantized;
  int64_t out_stride;  ///< In bytes.
  float top;
};

/// What a panel's columns are multiplied by, and then get added.
struct ColumnFactors {
  float alpha;
  float gain;                 ///< Of the sums alone. It undoes the strip's `a_gain`.
  const float *scale, *bias;  ///< Of the epilogue, or null.
  const float* scales;        ///< Of the first panel's weights, followed by their shifts. Null for bfloat16.
  int64_t panel_stride, columns;
};

struct QuantizedLoops {
  struct ByRows {
    void (*multiply[kTileRows + 1])(const QuantizedStrip& strip);

    /// Reads one panel after another, which on AMD's CPUs is up to twice as fast as eight at once. It leaves the sums
    /// in rows of `partial_stride`, for `finish`. Each group has one segment. Null for too many rows.
    void (*stream[kMostStreamedRows + 1])(const QuantizedStrip& strip, const StreamedRows& rows, float* sums);

    bool exists;  ///< Some CPUs of this instruction set have the instruction.
  };

  int lanes;
  int width;       ///< Of the tile of six rows, rounded up to a panel.
  ByRows dots[5];  ///< By `Dot`.

  /// By the number of rows: applies the epilogue to sums that are in `partial` already.
  void (*finish[kTileRows + 1])(const QuantizedStrip& strip);

  /// Writes a strip's `scale` and `bias`.
  void (*combine)(const ColumnFactors& factors, float* scale, float* bias);
};

struct QuantizeLoops {
  /// Widens `[low, high]` to hold the rows.
  void (*measure)(const FloatRows& rows, float& low, float& high);

  /// Gives false if a value is not finite. `clipping` may be null.
  bool (*encode)(const FloatRows& rows, QuantParams scale, Clipping* clipping);

  /// Chooses a scale for each `group` columns of each row.
  void (*encode_groups)(const FloatRows& rows, int64_t group, QuantParams* scales);

  void (*round_to_bfloat16)(const FloatRows& rows);
};

}  // namespace stillrun::kernels
