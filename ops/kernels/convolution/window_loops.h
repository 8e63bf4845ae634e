#pragma once

#include "ops/kernels/integers.h"
#include "ops/kernels/product/tile.h"

// The inner loops of convolutions and pools, and the plain data that they take.
namespace stillrun::kernels {

/// One axis of a `Window`.
struct WindowAxis {
  int64_t extent;  ///< Of the image.
  int64_t size, stride, dilation, padding;
};

struct Range {
  int64_t begin, end;
};

/// The coordinate in the image of the first tap of an output.
static constexpr int64_t first_tap(const WindowAxis& axis, int64_t output) {
  return output * axis.stride - axis.padding;
}

/// The taps of an output that are not padding.
static constexpr Range taps_inside(const WindowAxis& axis, int64_t output) {
  const int64_t first = first_tap(axis, output), room = axis.extent - first;
  const int64_t begin = first >= 0 ? 0 : ceil_div(-first, axis.dilation);
  const int64_t end = (axis.size - 1) * axis.dilation < room ? axis.size : ceil_div(room, axis.dilation);
  return {begin, greater(begin, end)};
}

struct ImageLayout {
  int64_t channels, height, width;
  int64_t channel_stride, y_stride, x_stride;
};

/// Pixels that may reach beyond their image.
struct Rectangle {
  int64_t y, x, rows, columns;
};

/// The floats after its end that staging may overwrite, and that a loop may read.
constexpr int64_t kStagingSlack = kLineFloats;

struct StagingLoops {
  /// Copies a rectangle to dense channels-last rows, `row_stride` floats apart, with the bits of `padding` beyond the
  /// image.
  void (*stage)(const float* image, const ImageLayout& layout, const Rectangle& part, float* to, int64_t row_stride,
                uint32_t padding);
};

/// Adjacent outputs `[x.begin, x.end)` of row `y` of one channels-last image.
struct PoolRow {
  const float* image;
  const ImageLayout* layout;
  const WindowAxis *y_axis, *x_axis;
  int64_t y;
  Range x;
  float* out;  ///< At `x.begin`.
  int64_t out_step;
};

struct PoolLoops {
  int lanes;
  void (*by_kind[3])(const PoolRow& row);
};

// Eight independent sums keep two FMA units with a latency of 4 busy, and leave room for a run of up to 7 weights.
constexpr int kDepthwisePixels = 8;

/// Tiles of `kDepthwisePixels` adjacent outputs, over all channels. The window is cut into runs of taps that read
/// the same pixels for neighbouring outputs, so that each is loaded once.
struct DepthwiseTiles {
  int64_t channels;
  int64_t runs;
  const float* const* pixels;  ///< For each run, the `DepthwiseLoop::span` pixels under the first tile.
  const float* weights;        ///< For each vector of channels, one vector for each tap of the runs.
  int64_t weight_stride;       ///< From the weights of one vector of channels to those of the next.

  float* out[kDepthwisePixels];
  const float* addend[kDepthwisePixels];  ///< The first is null if there is none.
  const Finish* finish;
  const float *scale, *bias;

  int64_t count;
  int64_t in_step, out_step, addend_step;  ///< From one tile to the next.
  bool prefetches;  ///< The last runs, which no earlier row of outputs has read, come from beyond L2.
};

/// Tap `t` of a run reads pixel `i * stride + t` for output `i`.
struct DepthwiseLoop {
  int taps, stride, span;
  void (*run)(const DepthwiseTiles& tiles);
};

struct DepthwiseLoops {
  int lanes;
  DepthwiseLoop single_taps;    ///< Serves any window.
  DepthwiseLoop whole_rows[5];  ///< For undilated windows of the usual widths and strides.
};

}  // namespace stillrun::kernels
