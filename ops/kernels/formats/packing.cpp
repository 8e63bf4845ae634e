#include "ops/kernels/formats/packing.h"

#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>

#include "ops/kernels/formats/panel_reader.h"
#include "ops/kernels/formats/rounding.h"

namespace stillrun::kernels {
namespace {

/// Calls `visit` with the pointer as one to elements of that format.
template <class Void, class Visit>
void with_elements(Format format, Void* plain, const Visit& visit) {
  const auto as = [&]<class Element>(Element /*tag*/) {
    visit(static_cast<std::conditional_t<std::is_const_v<Void>, const Element, Element>*>(plain));
  };
  format == Format::BFloat16 ? as(c10::BFloat16()) : format == Format::Float16 ? as(c10::Half()) : as(float());
}

/// One panel of a layout.
struct Panel {
  Panel(const PanelLayout& layout, const PanelParts& parts, int64_t index)
      : layout(layout),
        parts(parts),
        group(index / ceil_div(layout.columns, kPanelColumns)),
        column(index % ceil_div(layout.columns, kPanelColumns) * kPanelColumns),
        columns(lesser(kPanelColumns, layout.columns - column)) {}

  /// Calls `visit` for each tap, with its offset in the plain weight and in a panel of floats.
  template <class Visit>
  void for_each_tap(const Visit& visit) const {
    for (int64_t tap = 0; tap < layout.height * layout.width; ++tap) {
      visit((group * layout.columns + column) * layout.column_stride + tap / layout.width * layout.y_stride +
                tap % layout.width * layout.x_stride,
            tap * parts.tap_depth * kPanelColumns);
    }
  }

  /// The same for each element.
  template <class Visit>
  void for_each_element(const Visit& visit) const {
    for_each_tap([&](int64_t plain, int64_t packed) {
      for (int64_t lane = 0; lane < columns; ++lane) {
        for (int64_t input = 0; input < layout.inputs; ++input) {
          visit(plain + lane * layout.column_stride + input * layout.input_stride,
                packed + input * kPanelColumns + lane);
        }
      }
    });
  }

  const PanelLayout& layout;
  const PanelParts& parts;
  int64_t group, column, columns;
};

int64_t count_panels(const PanelLayout& layout) {
  return layout.groups * ceil_div(layout.columns, kPanelColumns);
}

/// Leaves the padding as it is.
void gather(const Panel& panel, Format format, const void* plain, float* floats) {
  const PanelLayout& layout = panel.layout;
  if (format != Format::Float32) {
    return with_elements(format, plain, [&](const auto* elements) {
      panel.for_each_element([&](int64_t from, int64_t to) { floats[to] = elements[from]; });
    });
  }
  panel.for_each_tap([&](int64_t from, int64_t to) {
    const Matrix tap{static_cast<const float*>(plain) + from, layout.inputs, panel.columns, layout.input_stride,
                     layout.column_stride};
    loops_for<TileLoops>(best_isa()).pack(tap, floats + to, 0);
  });
}

/// `floats` is scratch.
void pack_panel(const Panel& panel, const Recipe& recipe, Format format, const void* plain, std::vector<float>& floats,
                float* packed) {
  if (recipe.encoding.format == Format::Float32) {
    return gather(panel, format, plain, packed);
  }
  floats.assign(round_up(panel.parts.depth, kNibbleBlock) * kPanelColumns, 0);
  gather(panel, format, plain, floats.data());
  round_panel(panel.layout, panel.parts, recipe, panel.group, panel.column, floats, packed);
}

}  // namespace

void pack(const PanelLayout& layout, const Recipe& recipe, Format plain_format, const void* plain, float* packed) {
  const PanelParts parts(layout, recipe.encoding);
  constexpr int64_t kTaskFloats = 1 << 20;
  at::parallel_for(0, count_panels(layout), ceil_div(kTaskFloats, parts.panel_floats), [&](int64_t begin, int64_t end) {
    std::vector<float> floats;
    for (int64_t i = begin; i < end; ++i) {
      pack_panel({layout, parts, i}, recipe, plain_format, plain, floats, packed + i * parts.panel_floats);
    }
  });
  std::fill(std::ranges::copy(recipe.factors, packed + parts.factors).out, packed + parts.floats, 0.0F);
}

bool packs_to(const PanelLayout& layout, Format format, const void* plain, const float* packed) {
  const Recipe recipe{{format}};
  const PanelParts parts(layout, recipe.encoding);
  std::vector<float> floats, panel(parts.panel_floats);
  for (int64_t i = 0; i < count_panels(layout); ++i, packed += parts.panel_floats) {
    pack_panel({layout, parts, i}, recipe, format, plain, floats, panel.data());
    if (std::memcmp(static_cast<const void*>(panel.data()), packed, panel.size() * sizeof(float)) != 0) {
      return false;
    }
  }
  return true;
}

void unpack(const PanelLayout& layout, const Encoding& encoding, const float* packed, Format plain_format,
            void* plain) {
  const PanelReader reader(layout, encoding, best_isa());
  const PanelParts& parts = reader.parts();
  std::vector<float> scratch(reader.scratch_floats(kPanelColumns, parts.depth));
  for (int64_t i = 0; i < count_panels(layout); ++i) {
    const Panel panel(layout, parts, i);
    const float* floats =
        reader.read(packed, {panel.group, panel.column, panel.columns, 0, parts.depth}, scratch.data()).data;
    with_elements(plain_format, plain, [&](auto* elements) {
      panel.for_each_element([&](int64_t to, int64_t from) { elements[to] = floats[from]; });
    });
  }
}

}  // namespace stillrun::kernels
