#include <algorithm>

#include "ops/kernels/convolution/methods.h"

namespace stillrun::kernels {
namespace {

/// The tile at which Winograd's method is estimated to be fastest, if it applies and beats the direct one, when
/// that runs at `speed` times float32's.
std::optional<int> winograd_tile(const Convolution& work, Isa isa, double speed = 1) {
  const Window& window = work.window;
  constexpr Window::Pair kOnes{1, 1}, kThrees{3, 3};
  if (work.groups != 1 || window.size != kThrees || window.stride != kOnes || window.dilation != kOnes) {
    return std::nullopt;
  }
  // The transformed filters are floats, which would undo the saving of integers many times over.
  if (work.encoding.is_integer() || PanelParts(panels_of(work), work.encoding).tap_depth != window.in_sizes[1]) {
    return std::nullopt;
  }
  const Geometry g(window);
  const int lanes = loops_for<TileLoops>(isa).lanes;
  const auto vectors = [&](int64_t channels) { return static_cast<double>(ceil_div(channels, lanes)); };

  // Times are in vector FMAs, for one vector of output channels. Fitted on AVX2: transforming a vector takes 14, and
  // a product cannot end before its weights have come from memory, at 1.5 for each float.
  const double transforms = 14 * (1 + vectors(g.in.channels) / vectors(g.out_channels));
  const auto product = [&](double rows) { return static_cast<double>(g.in.channels) * std::max(rows, 1.5 * lanes); };

  double least = 9 * product(static_cast<double>(g.out_pixels())) / speed;
  std::optional<int> best;
  for (const int tile : {2, 4}) {
    const auto tiles = static_cast<double>(g.images * ceil_div(g.out_height, tile) * ceil_div(g.out_width, tile));
    if (const double time = (tile + 2) * (tile + 2) * (product(tiles) + tiles * transforms); time < least) {
      least = time;
      best = tile;
    }
  }
  return best;
}

}  // namespace

Filters::Filters(const Convolution& work)
    : groups(work.groups),
      outputs(work.window.out_sizes[1] / groups),
      inputs(work.window.in_sizes[1] / groups),
      height(work.window.size[0]),
      width(work.window.size[1]),
      output_stride(work.weight_strides[0]),
      input_stride(work.weight_strides[1]),
      y_stride(work.weight_strides[2]),
      x_stride(work.weight_strides[3]) {}

Packing Filters::packing(Form form, int lanes, int64_t floats) const {
  return {.derived_bytes = floats * sizeof(float),
          .derived_format = {static_cast<int64_t>(form), lanes, groups, outputs, inputs, height, width, output_stride,
                             input_stride, y_stride, x_stride}};
}

PanelLayout Filters::panels() const {
  return PanelLayout{groups, outputs, height, width, inputs, output_stride, y_stride, x_stride, input_stride}
      .canonical();
}

Segments Filters::segments(const PixelStrides& tap_strides, TapRun y, TapRun x, int64_t tap_depth) const {
  Segments segments;
  for (int64_t i = 0; i < y.count; ++i) {
    for (int64_t j = 0; j < x.count; ++j) {
      const int64_t tap = (y.first + i * y.step) * width + x.first + j * x.step;
      const Segment next{tap_strides.offset(0, i, j), tap * tap_depth * kPanelColumns, inputs};
      if (!segments.empty() && segments.back().a_offset + segments.back().depth == next.a_offset &&
          segments.back().b_offset + segments.back().depth * kPanelColumns == next.b_offset) {
        segments.back().depth += inputs;
      } else {
        segments.push_back(next);
      }
    }
  }
  return segments;
}

PanelLayout panels_of(const Convolution& work) {
  return Filters(work).panels();
}

bool winograd_beats(const Convolution& work, Isa isa, double speed) {
  return !work.transposed && winograd_tile(work, isa, speed);
}

KernelPtr make_kernel(const Convolution& work, Target target) {
  if (work.transposed) {
    return make_convolution_in_parts(work, target);
  }
  if (is_depthwise(panels_of(work))) {
    return make_depthwise_convolution(work, target);
  }
  const std::optional<int> tile = work.allows_winograd ? winograd_tile(work, target.isa) : std::nullopt;
  if (share_in_parts(work.window) < (tile ? 0.4 : 0.85)) {
    return make_convolution_in_parts(work, target);
  }
  return tile ? make_winograd_convolution(work, *tile, target) : make_direct_convolution(work, target);
}

}  // namespace stillrun::kernels
