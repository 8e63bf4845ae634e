#pragma once

#include <array>

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// A window that slides over float32 images. Sizes and strides are in the order [batch, channel, y, x], pairs in
/// the order [y, x], and no size is 0. Outputs have stride 1 along the channels, and any elsewhere.
struct Window {
  using Pair = std::array<int64_t, 2>;

  Dims in_sizes, in_strides, out_sizes, out_strides;
  Pair size{1, 1}, stride{1, 1}, dilation{1, 1};
  Pair padding{0, 0};  ///< Before the image. What the last window needs after it is padding too.
};

}  // namespace stillrun::kernels
