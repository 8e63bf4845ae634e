#pragma once

// The one packed form of a weight, on every CPU. A panel holds 16 columns for each step of the depth, padded with
// zeros. That is a cache line: one vector of AVX-512, two of AVX2 and four of SSE or NEON. formats/encoding.h
// has the narrower formats.

#include <compare>
#include <cstdint>

namespace stillrun::kernels {

constexpr int kPanelColumns = 16;

/// The right operand of a product, or the filters of a convolution, as they lie before they are packed. Each group has
/// its own panels, whose depth runs over [y, x, input].
struct PanelLayout {
  int64_t groups = 1, columns = 0;  ///< The columns are those of one group.
  int64_t height = 1, width = 1, inputs = 0;
  int64_t column_stride = 0, y_stride = 0, x_stride = 0, input_stride = 0;

  static PanelLayout of_matrix(int64_t depth, int64_t columns, int64_t depth_stride, int64_t column_stride);

  /// With stride 0 along each axis of size 1, so that layouts of the same elements compare equal.
  PanelLayout canonical() const;

  int64_t depth() const;
  int64_t elements() const;

  /// The elements fill as many floats, in some order.
  bool is_dense() const;

  auto operator<=>(const PanelLayout&) const = default;
};

}  // namespace stillrun::kernels
