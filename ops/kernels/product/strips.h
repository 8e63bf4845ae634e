#pragma once

#include "ops/kernels/integers.h"
#include "ops/kernels/kernel.h"
#include "ops/kernels/product/tile.h"

namespace stillrun::kernels {

/// The right operand of a product, as the tiles read it.
struct PanelView {
  const float* data;
  int64_t step, stride;  ///< From one step of the depth to the next, and from one panel to the next.
};

/// Shares among the strips that pass over one block of packed weights the fetching of another of the same size.
class Lookahead {
 public:
  /// With so few strips a product waits for memory, which serves several streams faster than one.
  static bool is_starved(int64_t rows) { return rows <= 9 * kTileRows; }

  Lookahead() = default;

  /// The block spans lines `[k, k + depth)` of the `columns` whose panels start at `next`. Each has `panel_floats` of
  /// weights.
  Lookahead(const TileLoops& tiles, const float* next, int64_t panel_stride, int64_t rows, int64_t columns, int64_t k,
            int64_t depth, int64_t panel_floats) {
    const int64_t width = tiles.width[kTileRows], strips = ceil_div(rows, kTileRows);
    const bool by_panel = columns <= width && (is_starved(rows) || (depth + kDepthUnit) * kPanelColumns < panel_floats);
    const int64_t stream_columns = by_panel ? kPanelColumns : columns;
    start_ = reinterpret_cast<uintptr_t>(next) + k * stream_columns * sizeof(float);
    share_ = depth * stream_columns * sizeof(float) / strips;
    step_ = ceil_div((by_panel ? kPanelColumns : width) * int64_t{sizeof(float)}, greater(strips, 2));
    gap_ = (by_panel ? panel_stride : kLineFloats) * int64_t{sizeof(float)};
  }

  void aim(Strip& strip, int64_t index) const {
    strip.prefetch = reinterpret_cast<const void*>(start_ + index * share_);  // NOLINT(performance-no-int-to-ptr)
    strip.prefetch_step = step_;
    strip.prefetch_gap = gap_;
  }

 private:
  uintptr_t start_ = 0, share_ = 0;  // The address is only a hint, and may leave its object.
  int64_t step_ = 0, gap_ = 0;
};

/// The size of a block of the `b_floats` weights that `rows` rows pass over. A block is at least one tile wide.
inline int64_t block_floats(const TileLoops& tiles, Caches caches, int64_t rows, int64_t b_floats, int64_t usual) {
  if (tiles.width[kTileRows] == kPanelColumns) {
    return caches.l2 / 8;  // It takes many such narrow tiles to repay setting up a strip.
  }
  // In a block of one tile, each panel can be a stream.
  return Lookahead::is_starved(rows) && b_floats > caches.l1 ? 0 : usual;
}

struct Sums {
  float* data;
  int64_t columns, row_stride;
  bool accumulates = false;  ///< The products are added to what is there, which is read in whole vectors.
};

/// `out = a @ b`, strip by strip, where `a` has stride 1 along its rows. Meanwhile it fetches panels like `b` at
/// `next`.
void multiply_strips(const TileLoops& tiles, const Matrix& a, PanelView b, const Sums& out,
                     const float* next = nullptr);

}  // namespace stillrun::kernels
