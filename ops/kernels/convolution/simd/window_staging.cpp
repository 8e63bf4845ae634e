#include "ops/kernels/convolution/window_loops.h"
#include "ops/kernels/simd/transpose.h"

// Every store is of a whole vector. What it spills past its pixel is overwritten by a later store, or is slack.
namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

void fill(float* to, int64_t count, uint32_t word) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, from_bits(Ints{} + static_cast<int32_t>(word)));
  }
}

STILLRUN_INLINE void copy(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, load_up_to(from + i, count - i));
  }
}

void interleave_planes(const float* from, int64_t channels, int64_t channel_stride, int64_t pixels, float* to) {
  for (int64_t x = 0; x < pixels; x += kLanes) {
    // The last channels go first, since they spill into the first channels of the next pixel.
    for (int64_t channel = (channels - 1) & -kLanes; channel >= 0; channel -= kLanes) {
      Vec block[kLanes];
      load_transposed(block, from + channel * channel_stride + x, channel_stride, channels - channel, pixels - x);
      STILLRUN_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (x + i < pixels) {
          store(to + (x + i) * channels + channel, block[i]);
        }
      }
    }
  }
}

/// Lane `i` of vector `Part` of three interleaved planes takes its pixel from the first two, or else from the third.
template <int Part>
constexpr int from_first_planes(int lane) {
  const int place = Part * kLanes + lane;
  return place / 3 + (place % 3 == 1 ? kLanes : 0);
}

template <int Part>
constexpr int from_third_plane(int lane) {
  const int place = Part * kLanes + lane;
  return place % 3 == 2 ? kLanes + place / 3 : lane;
}

/// The planes of a colour image would leave most of a transposed square empty.
void interleave_three_planes(const float* from, int64_t channel_stride, int64_t pixels, float* to) {
  int64_t x = 0;
  for (; pixels - x >= kLanes; x += kLanes) {
    const Vec a = load(from + x), b = load(from + channel_stride + x), c = load(from + 2 * channel_stride + x);
    store(to + 3 * x, shuffle<from_third_plane<0>>(shuffle<from_first_planes<0>>(a, b), c));
    store(to + 3 * x + kLanes, shuffle<from_third_plane<1>>(shuffle<from_first_planes<1>>(a, b), c));
    store(to + 3 * x + 2 * kLanes, shuffle<from_third_plane<2>>(shuffle<from_first_planes<2>>(a, b), c));
  }
  interleave_planes(from + x, 3, channel_stride, pixels - x, to + 3 * x);
}

void copy_pixels(const float* from, const ImageLayout& layout, int64_t pixels, float* to) {
  const int64_t channels = layout.channels, channel_stride = layout.channel_stride, x_stride = layout.x_stride;
  if (channel_stride == 1 && x_stride == channels) {
    copy(from, pixels * channels, to);
  } else if (channel_stride == 1) {
    for (int64_t x = 0; x < pixels; ++x) {
      copy(from + x * x_stride, channels, to + x * channels);
    }
  } else if (x_stride == 1 && channels == 3) {
    interleave_three_planes(from, channel_stride, pixels, to);
  } else if (x_stride == 1) {
    interleave_planes(from, channels, channel_stride, pixels, to);
  } else {
    for (int64_t x = 0; x < pixels; ++x) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        to[x * channels + channel] = from[x * x_stride + channel * channel_stride];
      }
    }
  }
}

void stage(const float* image, const ImageLayout& layout, const Rectangle& part, float* to, int64_t row_stride,
           uint32_t padding) {
  const int64_t channels = layout.channels;
  const int64_t begin = greater(part.x, 0), end = lesser(part.x + part.columns, layout.width);
  for (int64_t y = part.y; y < part.y + part.rows; ++y, to += row_stride) {
    if (y < 0 || y >= layout.height || begin >= end) {
      fill(to, part.columns * channels, padding);
      continue;
    }
    const int64_t before = begin - part.x, through = end - part.x;
    fill(to, before * channels, padding);
    copy_pixels(image + y * layout.y_stride + begin * layout.x_stride, layout, end - begin, to + before * channels);
    fill(to + through * channels, (part.columns - through) * channels, padding);
  }
}

constexpr StagingLoops kLoops{.stage = stage};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const StagingLoops& compiled_loops<StagingLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
