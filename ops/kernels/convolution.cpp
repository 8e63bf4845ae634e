#include "ops/kernels/convolution.h"

#include <algorithm>

namespace stillrun::kernels {
namespace {

/// The tile at which Winograd's method is estimated to be fastest, if it applies and beats the direct one.
std::optional<int> winograd_tile(const Convolution& work, Isa isa) {
  const Window& window = work.window;
  constexpr Window::Pair kOnes{1, 1}, kThrees{3, 3};
  if (work.groups != 1 || window.size != kThrees || window.stride != kOnes || window.dilation != kOnes) {
    return std::nullopt;
  }
  // Times are in vector FMAs, for one vector of output channels.
  constexpr double kPerTransformedVector = 10;
  constexpr double kPerStreamedVector = 12;

  const Geometry g(window);
  const int lanes = loops_for<TileLoops>(isa).lanes;
  const auto inputs = static_cast<double>(g.in.channels);
  const double transforms = 1 + static_cast<double>(ceil_div(g.in.channels, lanes)) / ceil_div(g.out_channels, lanes);
  double least = 9 * inputs * std::max<double>(g.out_pixels(), kPerStreamedVector);
  std::optional<int> best;
  for (const int tile : {2, 4}) {
    const auto tiles = static_cast<double>(g.images * ceil_div(g.out_height, tile) * ceil_div(g.out_width, tile));
    const double per_point = inputs * std::max(tiles, kPerStreamedVector) + tiles * transforms * kPerTransformedVector;
    if (const double time = (tile + 2) * (tile + 2) * per_point; time < least) {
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
  return {.format = {static_cast<int64_t>(form), lanes, groups, outputs, inputs, height, width, output_stride,
                     input_stride, y_stride, x_stride},
          .bytes = floats * sizeof(float)};
}

void Filters::pack_panels(const TileLoops& tile, const float* source, float* packed) const {
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t tap = 0; tap < taps(); ++tap) {
      const Matrix slice{source + group * outputs * output_stride + tap_offset(tap), inputs, outputs, input_stride,
                         output_stride};
      tile.pack(slice, packed + group * group_floats(tile) + tap * inputs * tile.panel, depth() * tile.panel);
    }
  }
}

KernelPtr make_kernel(const Convolution& work, Target target) {
  const Filters filters(work);
  if (filters.inputs == 1 && filters.outputs == 1) {
    return make_depthwise_convolution(work, target);
  }
  if (const std::optional<int> tile = winograd_tile(work, target.isa)) {
    return make_winograd_convolution(work, *tile, target);
  }
  return make_direct_convolution(work, target);
}

}  // namespace stillrun::kernels
