#pragma once

#include "ops/kernels/product/epilogue.h"

namespace stillrun::kernels {

/// A window that slides over float32 images. Sizes and strides are in the order [batch, channel, y, x], pairs in
/// the order [y, x], and no size is 0. Outputs have stride 1 along the channels, and any elsewhere.
struct Window {
  using Pair = std::array<int64_t, 2>;

  Dims in_sizes, in_strides, out_sizes, out_strides;
  Pair size{1, 1}, stride{1, 1}, dilation{1, 1};
  Pair padding{0, 0};  ///< Before the image. What the last window needs after it is padding too.
};

/// The inputs are the image, with any strides, a constant weight, and those of the epilogue, whose columns are
/// the output channels.
struct Convolution {
  Window window;
  int64_t groups = 1;
  Dims weight_strides;  ///< Over [output channel, input channel of the group, y, x].
  Epilogue epilogue;

  /// The window slides over the output, and spreads each pixel of the input there. It has one group.
  bool transposed = false;
  bool allows_winograd = true;
  Encoding encoding;  ///< Of the panels of the weight.
};

/// The image has stride 1 along the channels. Every window holds a pixel, and NaN wins Max.
struct Pool {
  enum class Kind : uint8_t {
    Max,
    Mean,        ///< Of the pixels in the window.
    PaddedMean,  ///< Padding counts as zeros.
  };

  Kind kind = Kind::Max;
  Window window;
};

PanelLayout panels_of(const Convolution& work);

KernelPtr make_kernel(const Convolution& work, Target target);
KernelPtr make_kernel(const Pool& work, Target target);

}  // namespace stillrun::kernels
