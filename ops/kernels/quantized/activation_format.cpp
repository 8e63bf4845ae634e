#include "ops/kernels/quantized/activation_format.h"

#include <cmath>
#include <limits>
#include <utility>

#include "ops/kernels/integers.h"
#include "ops/kernels/quantized/amx.h"

namespace stillrun::kernels {

bool can_multiply(Dot dot, Target target) {
  const Extensions& cpu = target.extensions;
  const bool has_vnni = target.isa == Isa::Avx512 ? cpu.avx512_vnni : cpu.avx_vnni;
  return loops_for<QuantizedLoops>(target.isa).dots[static_cast<size_t>(dot)].exists &&
         (dot != Dot::Vnni || has_vnni) && (dot != Dot::Signed || cpu.arm_dot) &&
         (dot != Dot::BFloat16 || cpu.bfloat16);
}

bool bfloat16_pays(int64_t rows, int64_t depth, Target target) {
  // Intel's vector instruction is slower than float32, so it pays only while a product waits for memory.
  return can_multiply(Dot::BFloat16, target) &&
         (target.vendor != Vendor::Intel || rows < kAmxSide || amx_for(rows, depth / 2, target) != nullptr);
}

std::optional<ActivationFormat> ActivationFormat::of(const PanelLayout& layout, const Encoding& encoding,
                                                     const float* packed, bool by_image, int64_t rows, Target target) {
  const PanelParts parts(layout, encoding);
  ActivationFormat format{.by_image = by_image, .width = layout.groups * layout.inputs};
  format.group = format.width;
  format.is_own = encoding.inputs == Encoding::Inputs::OwnQuantized;
  // Each group of a convolution must start a word.
  if ((by_image && parts.depth > kLongestSum) || (layout.groups > 1 && parts.tap_depth != layout.inputs)) {
    return std::nullopt;
  }
  if (encoding.format == Format::BFloat16 && bfloat16_pays(rows, parts.depth, target)) {
    format.dot = Dot::BFloat16;
    return format;
  }
  if (!encoding.takes_quantized()) {
    return std::nullopt;
  }
  if (can_multiply(Dot::Vnni, target)) {
    format.dot = Dot::Vnni;
  } else if (can_multiply(Dot::Signed, target)) {
    format.dot = Dot::Signed;
  } else if (!format.is_own && can_multiply(Dot::SevenBits, target)) {
    format.dot = Dot::SevenBits;
  }
  if (encoding.group != 0 && !by_image) {
    // Groups of a quarter of the size win back the lost bit.
    const int64_t group = format.dot == Dot::SevenBits ? round_up(encoding.group / 4, kNibbleRun) : encoding.group;
    format.group = lesser(group, format.width);
  }
  if (encoding.has_range()) {
    format.range.emplace(encoding.low, encoding.high);
  }
  if (encoding.is_smoothed) {
    format.factors = {{packed + parts.factors, packed + parts.floats}};
  }
  return format;
}

bool ActivationFormat::widen(std::span<Clipping> clipping, QuantParams* scales, int64_t elements) const {
  constexpr float kLargest = std::numeric_limits<float>::max();
  bool any = false;
  for (size_t sample = 0; sample < clipping.size(); ++sample) {
    const Clipping lost = std::exchange(clipping[sample], {});
    QuantParams& scale = scales[sample];
    // For a normal distribution within four deviations, a mean square of two steps is an error of 3%.
    if (lost.squares > static_cast<uint64_t>(2 * elements) && !std::isnan(scale.scale)) {
      const auto zero = static_cast<float>(scale.zero);
      const float low = -std::min(zero + lost.below, kLargest) * scale.scale;
      const float high = std::min(top() - zero + lost.above, kLargest) * scale.scale;
      scale = std::isfinite(low + high) ? scale_for(low, high, top()) : QuantParams{std::nanf(""), 0};
      any = true;
    }
  }
  return any;
}

int64_t ActivationFormat::row_bytes() const {
  return round_up(width * value_bytes(), sizeof(float));
}

int64_t ActivationFormat::groups() const {
  return ceil_div(width, group);
}

int64_t ActivationFormat::scales_offset(int64_t rows) const {
  return round_up(rows * row_bytes(), 64);
}

int64_t ActivationFormat::scale_count(int64_t rows, int64_t images) const {
  return !has_scales() ? 0 : by_image ? images : rows * groups();
}

int64_t ActivationFormat::bytes(int64_t rows, int64_t images) const {
  return scales_offset(rows) + scale_count(rows, images) * int64_t{sizeof(QuantParams)};
}

}  // namespace stillrun::kernels
