#pragma once

#include "ops/kernels/convolution/window.h"
#include "ops/kernels/convolution/window_loops.h"

namespace stillrun::kernels {

/// The strides between the pixels of a batch of images.
struct PixelStrides {
  int64_t image = 0, y = 0, x = 0;

  static PixelStrides of(const Dims& strides) { return {strides[0], strides[2], strides[3]}; }

  int64_t offset(int64_t at_image, int64_t at_y, int64_t at_x) const { return at_image * image + at_y * y + at_x * x; }
};

/// A `Window` with names in place of indices.
struct Geometry {
  explicit Geometry(const Window& window)
      : in{.channels = window.in_sizes[1],
           .height = window.in_sizes[2],
           .width = window.in_sizes[3],
           .channel_stride = window.in_sizes[1] == 1 ? 1 : window.in_strides[1],
           .y_stride = window.in_strides[2],
           .x_stride = window.in_strides[3]},
        in_image_stride(window.in_strides[0]),
        y{in.height, window.size[0], window.stride[0], window.dilation[0], window.padding[0]},
        x{in.width, window.size[1], window.stride[1], window.dilation[1], window.padding[1]},
        images(window.out_sizes[0]),
        out_channels(window.out_sizes[1]),
        out_height(window.out_sizes[2]),
        out_width(window.out_sizes[3]),
        out(PixelStrides::of(window.out_strides)) {}

  int64_t taps() const { return y.size * x.size; }
  int64_t out_pixels() const { return images * out_height * out_width; }
  bool channels_last() const { return in.channel_stride == 1; }

  /// Whether any tap of any output falls on padding.
  bool padded() const { return overhangs(y, out_height) || overhangs(x, out_width); }

  ImageLayout in;
  int64_t in_image_stride;
  WindowAxis y, x;
  int64_t images, out_channels, out_height, out_width;
  PixelStrides out;

 private:
  static bool overhangs(const WindowAxis& axis, int64_t outputs) {
    return axis.padding > 0 || first_tap(axis, outputs - 1) + (axis.size - 1) * axis.dilation >= axis.extent;
  }
};

}  // namespace stillrun::kernels
