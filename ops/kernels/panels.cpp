#include "ops/kernels/panels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "ops/kernels/integers.h"
#include "ops/kernels/kernel.h"
#include "ops/kernels/product/tile.h"

namespace stillrun::kernels {
namespace {

/// Calls `visit` for each tap of each group, with its offset before packing and that of its part of the first panel.
template <class Visit>
void for_each_tap(const PanelLayout& layout, const Visit& visit) {
  const int64_t group_floats = layout.packed_floats() / layout.groups;
  for (int64_t group = 0; group < layout.groups; ++group) {
    for (int64_t tap = 0; tap < layout.height * layout.width; ++tap) {
      visit(group * layout.columns * layout.column_stride + tap / layout.width * layout.y_stride +
                tap % layout.width * layout.x_stride,
            group * group_floats + tap * layout.inputs * kPanelColumns);
    }
  }
}

}  // namespace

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

int64_t PanelLayout::packed_floats() const {
  return groups * round_up(columns, kPanelColumns) * depth();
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

void pack(const PanelLayout& layout, const float* plain, float* packed) {
  const auto& tile = loops_for<TileLoops>(best_isa());
  for_each_tap(layout, [&](int64_t from, int64_t to) {
    tile.pack({plain + from, layout.inputs, layout.columns, layout.input_stride, layout.column_stride}, packed + to,
              layout.depth() * kPanelColumns);
  });
}

bool packs_to(const PanelLayout& layout, const float* plain, const float* packed) {
  std::vector<float> floats(layout.depth() * kPanelColumns);
  PanelLayout panel = layout;
  panel.groups = 1;
  for (int64_t group = 0; group < layout.groups; ++group) {
    for (int64_t column = 0; column < layout.columns; column += kPanelColumns, packed += floats.size()) {
      panel.columns = lesser(kPanelColumns, layout.columns - column);
      pack(panel, plain + (group * layout.columns + column) * layout.column_stride, floats.data());
      if (std::memcmp(static_cast<const void*>(floats.data()), packed, floats.size() * sizeof(float)) != 0) {
        return false;
      }
    }
  }
  return true;
}

void unpack(const PanelLayout& layout, const float* packed, float* plain) {
  for_each_tap(layout, [&](int64_t to, int64_t from) {
    for (int64_t column = 0; column < layout.columns; ++column) {
      const int64_t lane = column % kPanelColumns;
      const float* steps = packed + from + (column - lane) * layout.depth() + lane;
      for (int64_t input = 0; input < layout.inputs; ++input) {
        plain[to + column * layout.column_stride + input * layout.input_stride] = steps[input * kPanelColumns];
      }
    }
  });
}

}  // namespace stillrun::kernels
