#include "ops/kernels/convolution/window_loops.h"
#include "ops/kernels/product/simd/finish.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

constexpr int span(int taps, int stride) {
  return (kDepthwisePixels - 1) * stride + taps;
}

/// Each vector of channels fetches its share of a row of the next tile's pixels, in the order of their addresses.
template <int Stride>
STILLRUN_INLINE void prefetch_share(const float* pixel, int64_t shift, int64_t channel) {
  constexpr int kPixels = kDepthwisePixels * Stride;
  // The address is only a hint and may leave its object.
  const uintptr_t share = reinterpret_cast<uintptr_t>(pixel) + (shift + channel * kPixels) * sizeof(float);
  STILLRUN_UNROLL
  for (int offset = 0; offset < kPixels * kLanes; offset += kLineFloats) {
    __builtin_prefetch(reinterpret_cast<const void*>(share + offset * sizeof(float)));
  }
}

/// Computes `lanes` channels of one tile, whose pixels lie `shift` floats after those in the table.
template <int Taps, int Stride>
STILLRUN_INLINE void convolve_vector(const DepthwiseTiles& tiles, const Destination& to, const float* weights,
                                     int64_t shift, int64_t channel, int64_t lanes) {
  constexpr int kSpan = span(Taps, Stride);
  Vec sums[kDepthwisePixels][1];
  for_each_register<kDepthwisePixels, 1>([&](int i, int) { sums[i][0] = Vec{}; });

  const float* const* pixels = tiles.pixels;
  for (int64_t run = 0; run < tiles.runs; ++run, pixels += kSpan, weights += Taps * kLanes) {
    if (tiles.prefetches && run >= tiles.runs - Stride) {
      prefetch_share<Stride>(pixels[Taps - 1], shift + tiles.in_step, channel);
    }
    STILLRUN_UNROLL
    for (int pixel = 0; pixel < kSpan; ++pixel) {
      const Vec value = load_up_to(pixels[pixel] + (shift + channel), lanes);
      STILLRUN_UNROLL
      for (int tap = 0; tap < Taps; ++tap) {
        const int output = (pixel - tap) / Stride;
        if (pixel >= tap && (pixel - tap) % Stride == 0 && output < kDepthwisePixels) {
          sums[output][0] = fma(value, load(weights + tap * kLanes), sums[output][0]);
        }
      }
    }
  }
  finish_and_store(sums, to, channel, lanes);
}

template <int Taps, int Stride>
void convolve(const DepthwiseTiles& tiles) {
  const int64_t channels = tiles.channels;
  float* out[kDepthwisePixels];
  const float* addend[kDepthwisePixels] = {};
  const Destination to{*tiles.finish, tiles.scale, tiles.bias, addend, out};

  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    for (int i = 0; i < kDepthwisePixels; ++i) {
      out[i] = tiles.out[i] + tile * tiles.out_step;
      if (tiles.addend[0] != nullptr) {
        addend[i] = tiles.addend[i] + tile * tiles.addend_step;
      }
    }
    const float* weights = tiles.weights;
    int64_t channel = 0;
    for (; channel + kLanes <= channels; channel += kLanes, weights += tiles.weight_stride) {
      convolve_vector<Taps, Stride>(tiles, to, weights, tile * tiles.in_step, channel, kLanes);
    }
    if (channel < channels) {
      convolve_vector<Taps, Stride>(tiles, to, weights, tile * tiles.in_step, channel, channels & (kLanes - 1));
    }
  }
}

template <int Taps, int Stride>
constexpr DepthwiseLoop kLoop{Taps, Stride, span(Taps, Stride), convolve<Taps, Stride>};

constexpr DepthwiseLoops kLoops{
    .lanes = kLanes,
    .single_taps = kLoop<1, 1>,
    .whole_rows = {kLoop<3, 1>, kLoop<3, 2>, kLoop<5, 1>, kLoop<5, 2>, kLoop<7, 1>},
};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const DepthwiseLoops& compiled_loops<DepthwiseLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
