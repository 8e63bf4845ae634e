#pragma once

#include "ops/kernels/convolution/window.h"
#include "ops/kernels/product/epilogue.h"

namespace stillrun::kernels {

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

PanelLayout panels_of(const Convolution& work);

/// Unless it is transposed, such a convolution has a method of its own, which reads no panels.
inline bool is_depthwise(const PanelLayout& filters) {
  return filters.inputs == 1 && filters.columns == 1;
}

/// Whether Winograd's method in float32 is estimated to beat a direct one that multiplies `speed` times as fast.
bool winograd_beats(const Convolution& work, Isa isa, double speed);

KernelPtr make_kernel(const Convolution& work, Target target);

}  // namespace stillrun::kernels
