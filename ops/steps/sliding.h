#pragma once

#include "ops/kernels/convolution/window.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// The geometry of a window, less the sizes and strides that a step's views hold.
struct Sliding {
  kernels::Window::Pair size{1, 1}, stride{1, 1}, dilation{1, 1}, padding{0, 0};

  /// Over the step's first input.
  kernels::Window window(const Step& step) const;
};

/// Whether the step's first input and its output are batches of as many images.
bool maps_images(const Step& step);

std::ostream& operator<<(std::ostream& out, const Sliding& sliding);

}  // namespace stillrun::ops
