#include "ops/kernels/coded/coding.h"

#include "ops/kernels/integers.h"

namespace stillrun::kernels {

bool can_multiply(Dot dot, Target target) {
  const Extensions& cpu = target.extensions;
  const bool has_vnni = target.isa == Isa::Avx512 ? cpu.avx512_vnni : cpu.avx_vnni;
  return loops_for<CodedLoops>(target.isa).dots[static_cast<size_t>(dot)].exists && (dot != Dot::Vnni || has_vnni) &&
         (dot != Dot::Signed || cpu.arm_dot) && (dot != Dot::BFloat16 || cpu.bfloat16);
}

std::optional<Coding> Coding::of(const PanelLayout& layout, const Encoding& encoding, const float* packed,
                                 bool by_image, Target target) {
  const PanelParts parts(layout, encoding);
  Coding coding{.by_image = by_image, .width = layout.groups * layout.inputs};
  coding.group = coding.width;
  coding.is_own = encoding.inputs == Encoding::Inputs::OwnCodes;
  // Each group of a convolution must start a word.
  if ((by_image && parts.depth > kLongestSum) || (layout.groups > 1 && parts.tap_depth != layout.inputs)) {
    return std::nullopt;
  }
  if (encoding.format == Format::BFloat16 && can_multiply(Dot::BFloat16, target)) {
    coding.dot = Dot::BFloat16;
    return coding;
  }
  if (!encoding.takes_codes()) {
    return std::nullopt;
  }
  if (can_multiply(Dot::Vnni, target)) {
    coding.dot = Dot::Vnni;
  } else if (can_multiply(Dot::Signed, target)) {
    coding.dot = Dot::Signed;
  } else if (!coding.is_own && can_multiply(Dot::SevenBits, target)) {
    coding.dot = Dot::SevenBits;
  }
  if (encoding.group != 0 && !by_image) {
    // Groups of a quarter of the size win back the lost bit.
    const int64_t group = coding.dot == Dot::SevenBits ? round_up(encoding.group / 4, kNibbleRun) : encoding.group;
    coding.group = lesser(group, coding.width);
  }
  if (encoding.has_range()) {
    coding.range.emplace(encoding.low, encoding.high);
  }
  if (encoding.is_smoothed) {
    coding.factors.assign(packed + parts.factors, packed + parts.floats);
  }
  return coding;
}

int64_t Coding::row_bytes() const {
  return round_up(width * code_bytes(), sizeof(float));
}

int64_t Coding::groups() const {
  return ceil_div(width, group);
}

int64_t Coding::scales_offset(int64_t rows) const {
  return round_up(rows * row_bytes(), 64);
}

int64_t Coding::scale_count(int64_t rows, int64_t images) const {
  return !has_scales() ? 0 : by_image ? images : rows * groups();
}

int64_t Coding::bytes(int64_t rows, int64_t images) const {
  return scales_offset(rows) + scale_count(rows, images) * int64_t{sizeof(CodeScale)};
}

}  // namespace stillrun::kernels
