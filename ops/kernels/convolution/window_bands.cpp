#include "ops/kernels/convolution/window_bands.h"

#include <algorithm>

namespace stillrun::kernels {
namespace {

// Each band reads all the weights, so it needs enough pixels to repay their way from a farther cache.
constexpr int64_t kLeastBandPixels = 256;

/// The pixels from one tap of the first of some outputs to the same tap of the last.
int64_t reach(const WindowAxis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + 1;
}

/// Its input takes a quarter of L2, which it shares with its halo, the weights and the output.
Band largest_band(const Geometry& g, Caches caches) {
  const int64_t pixels = std::max(kLeastBandPixels, caches.l2 / 4 / (g.in.channels * g.y.stride * g.x.stride));
  // A part of one row brings all the rows under the window with it.
  if (const int64_t columns = std::max(kLeastBandPixels, pixels / g.y.size); columns < g.out_width) {
    return {.columns = columns};
  }
  return {.images = std::clamp<int64_t>(pixels / (g.out_height * g.out_width), 1, g.images),
          .rows = std::clamp<int64_t>(pixels / g.out_width, 1, g.out_height),
          .columns = g.out_width};
}

}  // namespace

Bands::Bands(const Geometry& geometry, bool staged, Target target)
    : geometry_(geometry),
      loops_(loops_for<StagingLoops>(target.isa)),
      largest_(largest_band(geometry, target.caches)) {
  const Geometry& g = geometry_;
  if (!staged) {
    window_strides_ = {g.in_image_stride, g.y.stride * g.in.y_stride, g.x.stride * g.in.x_stride};
    tap_strides_ = {.y = g.y.dilation * g.in.y_stride, .x = g.x.dilation * g.in.x_stride};
    return;
  }
  const auto staging = [](const WindowAxis& axis, int64_t outputs) {
    return axis.dilation > reach(axis, outputs) ? Staging{.boxes = axis.size}
                                                : Staging{.halo = (axis.size - 1) * axis.dilation};
  };
  y_ = staging(g.y, largest_.rows);
  x_ = staging(g.x, largest_.columns);
  row_floats_ = (reach(g.x, largest_.columns) + x_.halo) * g.in.channels;
  box_floats_ = (reach(g.y, largest_.rows) + y_.halo) * row_floats_;
  window_strides_ = {y_.boxes * x_.boxes * box_floats_, g.y.stride * row_floats_, g.x.stride * g.in.channels};
  tap_strides_ = {.y = y_.boxes > 1 ? x_.boxes * box_floats_ : g.y.dilation * row_floats_,
                  .x = x_.boxes > 1 ? box_floats_ : g.x.dilation * g.in.channels};
  scratch_floats_ = round_up(largest_.images * window_strides_.image + kStagingSlack, kLineFloats);
}

Band Bands::first_of(Range pixels) const {
  const int64_t height = geometry_.out_height, width = geometry_.out_width;
  const int64_t count = pixels.end - pixels.begin, row = pixels.begin / width;
  Band band{.image = row / height, .y = row % height, .x = pixels.begin % width};
  band.columns = even_piece(std::min(count, width - band.x), largest_.columns);
  if (band.columns == width) {
    band.rows = even_piece(std::min(count / width, height - band.y), largest_.rows);
    if (band.rows == height) {
      band.images = even_piece(count / (height * width), largest_.images);
    }
  }
  return band;
}

BandInput Bands::input(const Band& band, const float* images, float* scratch,
                       c10::function_ref<uint32_t(int64_t)> padding) const {
  const Geometry& g = geometry_;
  const int64_t top = first_tap(g.y, band.y), left = first_tap(g.x, band.x);
  if (scratch_floats_ == 0) {
    return {images, band.image * g.in_image_stride + top * g.in.y_stride + left * g.in.x_stride};
  }
  const int64_t rows = reach(g.y, band.rows) + y_.halo, columns = reach(g.x, band.columns) + x_.halo;
  float* box = scratch;
  for (int64_t image = band.image; image < band.image + band.images; ++image) {
    for (int64_t i = 0; i < y_.boxes; ++i) {
      for (int64_t j = 0; j < x_.boxes; ++j, box += box_floats_) {
        const Rectangle part{top + i * g.y.dilation, left + j * g.x.dilation, rows, columns};
        loops_.stage(images + image * g.in_image_stride, g.in, part, box, row_floats_, padding ? padding(image) : 0);
      }
    }
  }
  return {scratch, 0};
}

}  // namespace stillrun::kernels
