#include "ops/kernels/formats/encoding.h"

#include <array>
#include <cmath>

#include "ops/kernels/integers.h"

namespace stillrun::kernels {
namespace {

struct Traits {
  const char* name;
  int64_t tap_unit;  // The steps that a tile takes at once.
};

constexpr std::array<Traits, 5> kTraits{{{"float32", 1}, {"bfloat16", 2}, {"float16", 2}, {"int8", 4}, {"int4", 4}}};

const Traits& traits(Format format) {
  return kTraits.at(static_cast<size_t>(format));
}

}  // namespace

const char* name(Format format) {
  return traits(format).name;
}

bool is_valid(const PanelLayout& layout, const Encoding& encoding) {
  if (!encoding.is_integer()) {
    return encoding == Encoding{encoding.format};
  }
  // Padding must stand for 0, which a nibble need not reach.
  if (encoding.group < 0 || encoding.group % kNibbleRun != 0 ||
      (encoding.format == Format::Int4 && layout.inputs % 4 != 0)) {
    return false;
  }
  if (!encoding.takes_quantized()) {
    return encoding == Encoding{.format = encoding.format, .group = encoding.group};
  }
  const PanelParts parts(layout, encoding);
  return parts.group <= kLongestSum && encoding.low <= 0 && encoding.high >= 0 &&
         std::isfinite(encoding.high - encoding.low) && (encoding.group == 0 || !encoding.has_range());
}

PanelParts::PanelParts(const PanelLayout& layout, const Encoding& encoding)
    : format(encoding.format),
      tap_depth(round_up(layout.inputs, traits(format).tap_unit)),
      depth(layout.height * layout.width * tap_depth),
      group(encoding.group == 0 ? depth : lesser(encoding.group, depth)),
      scale_depth(round_up(encoding.takes_quantized() ? depth : group, kDepthUnit)) {
  const int64_t unit = format == Format::Float32 ? 1 : format == Format::Int4 ? kNibbleBlock : kDepthUnit;
  scales = lines(round_up(depth, unit)) * kLineFloats;
  shifts = scales + (encoding.is_integer() ? ceil_div(depth, scale_depth) * kLineFloats : 0);
  panel_floats = shifts + (encoding.takes_quantized() ? kLineFloats : 0);
  group_floats = ceil_div(layout.columns, kPanelColumns) * panel_floats;
  factors = layout.groups * group_floats;
  floats = factors + (encoding.is_smoothed ? round_up(layout.groups * layout.inputs, kLineFloats) : 0);
}

int64_t PanelParts::lines(int64_t k) const {
  return format == Format::Int4 ? k * kNibbleBlockLines / kNibbleBlock : k / traits(format).tap_unit;
}

}  // namespace stillrun::kernels
