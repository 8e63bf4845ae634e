#pragma once

#include <algorithm>
#include <span>

#include "ops/kernels/kernel.h"
#include "ops/kernels/quantized/quantized_loops.h"

namespace stillrun::kernels {

/// Whether the target has both the tile and the instruction.
bool can_multiply(Dot dot, Target target);

/// Whether so many rows, of a depth in values, are quicker in bfloat16 than in float32.
bool bfloat16_pays(int64_t rows, int64_t depth, Target target);

/// They lie in a weight's panels, and compare by value.
struct Factors : std::span<const float> {
  bool operator==(const Factors& other) const { return std::ranges::equal(*this, other); }
};

/// How the activations of a product or a convolution are quantized.
///
/// Quantized activations lie in dense rows, a pixel's channels for one, each padded to a whole word. Their scales
/// follow them.
struct ActivationFormat {
  Dot dot = Dot::Widened;
  bool by_image = false;  ///< An image has one scale. Otherwise each row has one for each group of its columns.
  bool is_own = false;    ///< The model came with it.
  int64_t width = 0, group = 0;
  std::optional<std::pair<float, float>> range;  ///< Without one, each scale is chosen at run time.
  Factors factors;                               ///< One for each column, padded to a whole line, or none.

  /// That which a weight asks for, whose panels must outlive it. Nothing if so many rows are multiplied as floats.
  static std::optional<ActivationFormat> of(const PanelLayout& layout, const Encoding& encoding, const float* packed,
                                            bool by_image, int64_t rows, Target target);

  bool has_scales() const { return dot != Dot::BFloat16; }
  float top() const { return dot == Dot::SevenBits ? 127 : 255; }
  QuantParams fixed_scale() const { return scale_for(range.value().first, range.value().second, top()); }

  /// Whether its range came from calibration, and so gives way to larger values. A model's own clips them in eager too.
  bool may_widen() const { return range && !is_own; }

  /// Gives a wider scale to each sample, of so many `elements`, that has lost much more by clipping than by rounding.
  /// Tells whether there was one, which must then be quantized again. It clears `clipping`.
  bool widen(std::span<Clipping> clipping, QuantParams* scales, int64_t elements) const;

  int64_t value_bytes() const { return has_scales() ? 1 : 2; }
  int64_t row_bytes() const;
  int64_t groups() const;

  /// For so many rows, of so many images if that is what the scales are for.
  int64_t scales_offset(int64_t rows) const;
  int64_t scale_count(int64_t rows, int64_t images) const;
  int64_t bytes(int64_t rows, int64_t images) const;

  bool operator==(const ActivationFormat&) const = default;
};

/// Which operands of a product or a convolution are quantized. An addend or an output may be only if the left operand
/// is bytes, and then has a range.
struct OperandFormats {
  std::optional<ActivationFormat> left, addend, out;
};

/// Quantizes float32 rows, with any strides. The last axis is the columns, and the first the images.
struct Quantize {
  Dims sizes, strides;
  ActivationFormat format;
};

KernelPtr make_kernel(const Quantize& work, Target target);

}  // namespace stillrun::kernels
