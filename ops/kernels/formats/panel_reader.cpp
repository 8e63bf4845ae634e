#include "ops/kernels/formats/panel_reader.h"

namespace stillrun::kernels {

PanelReader::PanelReader(const PanelLayout& layout, const Encoding& encoding, Isa isa)
    : layout_(layout),
      encoding_(encoding),
      parts_(layout, encoding),
      loop_(loops_for<FormatLoops>(isa).widen[static_cast<size_t>(encoding.format)]) {}

PanelView PanelReader::widen(const float* packed, const Block& block, float* scratch) const {
  const int64_t begin = block.k & -kDepthUnit, end = round_up(block.k + block.depth, kDepthUnit);
  const int64_t stride = (end - begin) * kPanelColumns;
  const float* from = panel(packed, block);
  for (int64_t i = 0; i < ceil_div(block.columns, kPanelColumns); ++i, from += parts_.panel_floats) {
    float* const to = scratch + i * stride;
    loop_(from, parts_, begin, end, to);
    for (int64_t k = begin; encoding_.is_smoothed && k < end; ++k) {
      const int64_t input = lesser(k % parts_.tap_depth, layout_.inputs - 1);
      const float factor = packed[parts_.factors + block.group * layout_.inputs + input];
      for (int lane = 0; lane < kPanelColumns; ++lane) {
        to[(k - begin) * kPanelColumns + lane] *= factor;
      }
    }
  }
  return {scratch + (block.k - begin) * kPanelColumns, kPanelColumns, stride};
}

}  // namespace stillrun::kernels
