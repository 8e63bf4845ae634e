#include "ops/kernels/convolution/window_loops.h"
#include "ops/kernels/simd/vec.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

struct Max {
  static constexpr float kNeutral = -kInfinity;

  // Of equal values the earlier stays, which decides between 0 and -0 as ATen does.
  STILLRUN_INLINE static Vec combine(Vec earlier, Vec later) { return maximum(later, earlier); }
  STILLRUN_INLINE static Vec finish(Vec total, int64_t /*pixels*/, int64_t /*taps*/) { return total; }
};

template <bool CountsPadding>
struct Mean {
  static constexpr float kNeutral = 0;

  STILLRUN_INLINE static Vec combine(Vec earlier, Vec later) { return earlier + later; }
  STILLRUN_INLINE static Vec finish(Vec total, int64_t pixels, int64_t taps) {
    return total / static_cast<float>(CountsPadding ? taps : pixels);
  }
};

/// The pixels of one window.
struct Pixels {
  const float* first;
  int64_t rows, columns;
  int64_t y_step, x_step;
  int64_t taps;  ///< Padding included.
};

/// Pools `Vectors` vectors of channels, each of `lanes` lanes.
template <class Kind, int Vectors>
STILLRUN_INLINE void pool_channels(const Pixels& pixels, int64_t channel, int64_t lanes, float* out) {
  Vec totals[Vectors];
  STILLRUN_UNROLL
  for (Vec& total : totals) {
    total = splat(Kind::kNeutral);
  }
  for (int64_t y = 0; y < pixels.rows; ++y) {
    const float* row = pixels.first + y * pixels.y_step + channel;
    // A total for each row makes a mean's rounding error grow with the window's side, not with its area.
    Vec of_row[Vectors];
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      of_row[v] = load_up_to(row + v * kLanes, lanes);
    }
    for (int64_t x = 1; x < pixels.columns; ++x) {
      STILLRUN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        of_row[v] = Kind::combine(of_row[v], load_up_to(row + x * pixels.x_step + v * kLanes, lanes));
      }
    }
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      totals[v] = Kind::combine(totals[v], of_row[v]);
    }
  }
  STILLRUN_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    store_up_to(out + channel + v * kLanes, Kind::finish(totals[v], pixels.rows * pixels.columns, pixels.taps), lanes);
  }
}

template <class Kind>
void pool_row(const PoolRow& row) {
  const ImageLayout layout = *row.layout;
  const WindowAxis y_axis = *row.y_axis, x_axis = *row.x_axis;
  const Range y_taps = taps_inside(y_axis, row.y);
  const float* top = row.image + (first_tap(y_axis, row.y) + y_taps.begin * y_axis.dilation) * layout.y_stride;

  for (int64_t x = row.x.begin; x < row.x.end; ++x) {
    const Range x_taps = taps_inside(x_axis, x);
    const Pixels pixels{.first = top + (first_tap(x_axis, x) + x_taps.begin * x_axis.dilation) * layout.x_stride,
                        .rows = y_taps.end - y_taps.begin,
                        .columns = x_taps.end - x_taps.begin,
                        .y_step = y_axis.dilation * layout.y_stride,
                        .x_step = x_axis.dilation * layout.x_stride,
                        .taps = y_axis.size * x_axis.size};
    float* out = row.out + (x - row.x.begin) * row.out_step;
    int64_t channel = 0;
    for (; channel + 4 * kLanes <= layout.channels; channel += 4 * kLanes) {
      pool_channels<Kind, 4>(pixels, channel, kLanes, out);
    }
    for (; channel + kLanes <= layout.channels; channel += kLanes) {
      pool_channels<Kind, 1>(pixels, channel, kLanes, out);
    }
    if (channel < layout.channels) {
      pool_channels<Kind, 1>(pixels, channel, layout.channels & (kLanes - 1), out);
    }
  }
}

constexpr PoolLoops kLoops{.lanes = kLanes, .by_kind = {pool_row<Max>, pool_row<Mean<false>>, pool_row<Mean<true>>}};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const PoolLoops& compiled_loops<PoolLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
