#include "ops/kernels/panels.h"

#include <algorithm>
#include <array>
#include <utility>

namespace stillrun::kernels {

PanelLayout PanelLayout::of_matrix(int64_t depth, int64_t columns, int64_t depth_stride, int64_t column_stride) {
  return PanelLayout{.columns = columns, .inputs = depth, .column_stride = column_stride, .input_stride = depth_stride}
      .canonical();
}

PanelLayout PanelLayout::canonical() const {
  PanelLayout result = *this;
  result.column_stride = groups * columns == 1 ? 0 : column_stride;
  result.y_stride = height == 1 ? 0 : y_stride;
  result.x_stride = width == 1 ? 0 : x_stride;
  result.input_stride = inputs == 1 ? 0 : input_stride;
  return result;
}

int64_t PanelLayout::depth() const {
  return height * width * inputs;
}

int64_t PanelLayout::elements() const {
  return groups * columns * depth();
}

bool PanelLayout::is_dense() const {
  std::array<std::pair<int64_t, int64_t>, 4> axes{
      {{column_stride, groups * columns}, {y_stride, height}, {x_stride, width}, {input_stride, inputs}}};
  std::ranges::sort(axes);
  int64_t expected = 1;
  return std::ranges::all_of(axes, [&](const auto& axis) {
    return axis.second == 1 || axis.first == std::exchange(expected, expected * axis.second);
  });
}

}  // namespace stillrun::kernels
