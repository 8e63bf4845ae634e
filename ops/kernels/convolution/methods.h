#pragma once

#include "ops/kernels/convolution/convolution.h"
#include "ops/kernels/convolution/window_geometry.h"

// The methods among which `make_kernel(Convolution)` chooses, and what they share.
namespace stillrun::kernels {

/// A product in which each output pixel is a row and the depth runs over its window. It serves every convolution.
KernelPtr make_direct_convolution(const Convolution& work, Target target);

struct Filters;

/// Evenly spaced taps of a filter, along one axis.
struct TapRun {
  int64_t first = 0, step = 1, count = 0;
};

/// The same for a window that holds only those taps of the filters, along y and x.
KernelPtr make_direct_convolution(const Convolution& work, const Filters& filters, TapRun y, TapRun x, Target target);

/// Cuts the output into parts, each a direct convolution by just the taps that reach the input from there.
KernelPtr make_convolution_in_parts(const Convolution& work, Target target);

/// The time of that method, estimated as a share of the direct one's.
double share_in_parts(const Window& window);

/// For groups of one input channel and one output channel.
KernelPtr make_depthwise_convolution(const Convolution& work, Target target);

/// For one group, a 3x3 window, and no stride or dilation. It computes squares of `tile` outputs a side: 2 or 4.
KernelPtr make_winograd_convolution(const Convolution& work, int tile, Target target);

/// Moves a pointer to an optional operand.
inline const float* offset_unless_null(const float* operand, int64_t offset) {
  return operand != nullptr ? operand + offset : nullptr;
}

inline PixelStrides addend_strides(const Epilogue& epilogue) {
  return epilogue.has_addend ? PixelStrides::of(epilogue.addend_strides) : PixelStrides{};
}

/// Those of a 3x3 window need no allocation.
using Segments = c10::SmallVector<Segment, 9>;

/// The weight of a convolution as it comes.
struct Filters {
  enum class Form : uint8_t { Depthwise, Winograd2, Winograd4 };

  explicit Filters(const Convolution& work);

  int64_t taps() const { return height * width; }
  int64_t depth() const { return taps() * inputs; }

  /// Of a tap, counted in row-major order.
  int64_t tap_offset(int64_t tap) const { return tap / width * y_stride + tap % width * x_stride; }

  /// For a derived form of so many floats.
  Packing packing(Form form, int lanes, int64_t floats) const;

  PanelLayout panels() const;

  /// The depth of those panels over a channels-last input. Taps that are adjacent in it share a segment.
  /// Each tap takes `tap_depth` steps of the panels.
  Segments segments(const PixelStrides& tap_strides, TapRun y, TapRun x, int64_t tap_depth) const;

  int64_t groups;
  int64_t outputs, inputs;  ///< The channels of one group.
  int64_t height, width;
  int64_t output_stride, input_stride, y_stride, x_stride;
};

}  // namespace stillrun::kernels
