#pragma once

#include "ops/kernels/convolution/window_bands.h"
#include "ops/kernels/quantized/activation_format.h"

namespace stillrun::kernels {

/// Where the rows of an operand are, and their scales if it is quantized.
struct OperandRows {
  OperandRows(const std::optional<ActivationFormat>& format, const PixelStrides& strides, const Dims& sizes)
      : element_bytes(format ? format->value_bytes() : int64_t{sizeof(float)}),
        bytes{strides.image * element_bytes, strides.y * element_bytes, strides.x * element_bytes} {
    if (format && format->has_scales()) {
      const int64_t groups = format->groups(), rows = sizes[0] * sizes[2] * sizes[3];
      scales = format->by_image ? PixelStrides{1, 0, 0}
                                : PixelStrides{sizes[2] * sizes[3] * groups, sizes[3] * groups, groups};
      scales_offset = format->scales_offset(rows);
      scale_count = format->scale_count(rows, sizes[0]);
    }
  }

  template <class Float>
  auto* first_scale(Float* data) const {
    using Scale = std::conditional_t<std::is_const_v<Float>, const QuantParams, QuantParams>;
    return reinterpret_cast<Scale*>(data + scales_offset / sizeof(float));
  }

  int64_t element_bytes;
  PixelStrides bytes, scales;
  int64_t scales_offset = 0, scale_count = 0;
};

/// Lists `count` pixels of one row of an operand, from a column on.
template <class Float>
void point_at_bytes(Float** pointers, int64_t count, Float* data, const OperandRows& rows, const Cursor& at,
                    int64_t column) {
  using Byte = std::conditional_t<std::is_const_v<Float>, const std::byte, std::byte>;
  Byte* first = reinterpret_cast<Byte*>(data) + rows.bytes.offset(at.image, at.y, at.x) + column * rows.element_bytes;
  for (int64_t i = 0; i < count; ++i) {
    pointers[i] = reinterpret_cast<Float*>(first + i * rows.bytes.x);
  }
}

}  // namespace stillrun::kernels
