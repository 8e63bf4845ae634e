#pragma once

#include "ops/kernels/convolution/window.h"

namespace stillrun::kernels {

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

KernelPtr make_kernel(const Pool& work, Target target);

}  // namespace stillrun::kernels
