#include "ops/kernels/product/strips.h"

namespace stillrun::kernels {

void multiply_strips(const TileLoops& tiles, const Matrix& a, PanelView b, const Sums& out, const float* next) {
  static constexpr Finish kPlainStore;
  const Segment segment{.a_offset = 0, .b_offset = 0, .depth = a.columns};
  const Lookahead ahead =
      next ? Lookahead(tiles, next, b.stride, a.rows, out.columns, 0, a.columns, b.stride) : Lookahead();
  Strip strip;
  strip.addend[0] = nullptr;
  strip.begin = 0;
  strip.end = out.columns;
  strip.segments = &segment;
  strip.segment_count = 1;
  strip.b = b.data;
  strip.b_step = b.step;
  strip.panel_stride = b.stride;
  strip.finish = &kPlainStore;
  strip.partial_stride = out.row_stride;
  for (int64_t row = 0, index = 0; row < a.rows; ++index) {
    const int64_t height = strip_height(a.rows - row);
    strip.partial = out.accumulates ? out.data + row * out.row_stride : nullptr;
    ahead.aim(strip, index);
    for (int64_t i = 0; i < height; ++i, ++row) {
      strip.a[i] = a.data + row * a.row_stride;
      strip.out[i] = out.data + row * out.row_stride;
    }
    tiles.multiply[height](strip);
  }
}

}  // namespace stillrun::kernels
