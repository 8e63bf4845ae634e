#include "ops/kernels/formats/packing.h"

#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>
#include <numeric>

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

/// Takes the panels of a plain weight to floats, one at a time.
class PanelSource {
 public:
  PanelSource(Format format, const void* plain) : format_(format), plain_(plain) {}

  /// Leaves the padding as it is.
  void gather(const Panel& panel, float* floats) {
    const PanelLayout& layout = panel.layout;
    panel.for_each_tap([&](int64_t from, int64_t to) {
      const Matrix tap = format_ == Format::Float32 ? Matrix{static_cast<const float*>(plain_) + from, layout.inputs,
                                                             panel.columns, layout.input_stride, layout.column_stride}
                                                    : widened(panel, static_cast<const uint16_t*>(plain_) + from);
      loops_for<TileLoops>(best_isa()).pack(tap, floats + to, 0);
    });
  }

  /// Padded as `RoundingLoops` wants it. It lasts until the next call.
  float* padded(const Panel& panel) {
    floats_.assign(round_up(panel.parts.depth, kNibbleBlock) * kPanelColumns, 0);
    gather(panel, floats_.data());
    return floats_.data();
  }

 private:
  /// One tap of halves. The runs that are contiguous stay so.
  Matrix widened(const Panel& panel, const uint16_t* halves) {
    const PanelLayout& layout = panel.layout;
    const auto widen = [&](int64_t from, int64_t count, int64_t to) {
      loops_for<RoundingLoops>(best_isa()).widen_plain(format_, halves + from, count, tap_.data() + to);
    };
    tap_.resize(layout.inputs * kPanelColumns);
    if (layout.input_stride == 1) {
      for (int64_t column = 0; column < panel.columns; ++column) {
        widen(column * layout.column_stride, layout.inputs, column * layout.inputs);
      }
      return {tap_.data(), layout.inputs, panel.columns, 1, layout.inputs};
    }
    const int64_t run = layout.column_stride == 1 ? panel.columns : 1;
    for (int64_t input = 0; input < layout.inputs; ++input) {
      for (int64_t column = 0; column < panel.columns; column += run) {
        widen(input * layout.input_stride + column * layout.column_stride, run, input * kPanelColumns + column);
      }
    }
    return {tap_.data(), layout.inputs, panel.columns, kPanelColumns, 1};
  }

  Format format_;
  const void* plain_;
  std::vector<float> tap_, floats_;
};

/// Values for each input of each group, as values for each step of each group's depth.
std::vector<float> by_step(const PanelLayout& layout, const PanelParts& parts, const std::vector<float>& values,
                           float padding) {
  std::vector<float> steps(values.empty() ? 0 : layout.groups * parts.depth, padding);
  for (int64_t first = 0; first < std::ssize(steps); first += parts.tap_depth) {
    std::copy_n(values.begin() + first / parts.depth * layout.inputs, layout.inputs, steps.begin() + first);
  }
  return steps;
}

class PanelWriter {
 public:
  PanelWriter(const PanelLayout& layout, const PanelParts& parts, const Recipe& recipe)
      : recipe_(recipe),
        factors_(by_step(layout, parts, recipe.factors, 1)),
        means_(by_step(layout, parts, recipe.means, 0)) {
    for (size_t k = 0; k < means_.size() && !factors_.empty(); ++k) {
      means_[k] *= factors_[k];
    }
  }

  void write(const Panel& panel, PanelSource& source, float* packed) const {
    const PanelParts& parts = panel.parts;
    if (parts.format == Format::Float32) {
      return source.gather(panel, packed);
    }
    std::fill_n(packed, parts.panel_floats, 0.0F);
    const bool has_scales = recipe_.encoding.is_integer() && !recipe_.scales.empty();
    const int64_t lines = has_scales ? ceil_div(parts.depth, parts.scale_depth) : 0;
    for (int64_t i = 0; i < panel.columns * lines; ++i) {
      packed[parts.scales + i % lines * kPanelColumns + i / lines] =
          recipe_.scales[(panel.group * panel.layout.columns + panel.column) * lines + i];
    }
    const auto of_group = [&](const std::vector<float>& steps) {
      return steps.empty() ? nullptr : &steps[panel.group * parts.depth];
    };
    const PanelRounding rounding{parts, has_scales, recipe_.encoding.takes_quantized(), of_group(factors_),
                                 of_group(means_)};
    loops_for<RoundingLoops>(best_isa()).round_panel(rounding, source.padded(panel), packed);
  }

 private:
  const Recipe& recipe_;
  std::vector<float> factors_, means_;
};

}  // namespace

void pack(const PanelLayout& layout, const Recipe& recipe, Format plain_format, const void* plain, float* packed) {
  const PanelParts parts(layout, recipe.encoding);
  const PanelWriter writer(layout, parts, recipe);
  constexpr int64_t kTaskWeights = 1 << 18;
  const int64_t grain = ceil_div(kTaskWeights, parts.depth * kPanelColumns);
  at::parallel_for(0, count_panels(layout), grain, [&](int64_t begin, int64_t end) {
    PanelSource source(plain_format, plain);
    for (int64_t i = begin; i < end; ++i) {
      writer.write({layout, parts, i}, source, packed + i * parts.panel_floats);
    }
  });
  std::fill(std::ranges::copy(recipe.factors, packed + parts.factors).out, packed + parts.floats, 0.0F);
}

std::vector<float> input_energies(const PanelLayout& layout, Format plain_format, const void* plain) {
  const PanelParts parts(layout, {});
  const int64_t panels = ceil_div(layout.columns, kPanelColumns), floats = parts.depth * kPanelColumns;
  constexpr int64_t kShares = 8;  // Not by the threads, on which the sums must not depend.
  std::vector<float> sums(layout.groups * kShares * floats);
  at::parallel_for(0, layout.groups * kShares, 1, [&](int64_t begin, int64_t end) {
    PanelSource source(plain_format, plain);
    for (int64_t share = begin; share < end; ++share) {
      for (int64_t i = share % kShares; i < panels; i += kShares) {
        const float* panel = source.padded({layout, parts, share / kShares * panels + i});
        loops_for<RoundingLoops>(best_isa()).add_energies(panel, parts.depth, &sums[share * floats]);
      }
    }
  });
  std::vector<float> energies(layout.groups * layout.inputs);
  const auto weights = static_cast<float>(layout.columns * layout.height * layout.width);
  for (int64_t line = 0; line < std::ssize(sums) / kPanelColumns; ++line) {
    const auto first = sums.begin() + line * kPanelColumns;
    energies[line / (kShares * parts.depth) * layout.inputs + line % layout.inputs] +=
        std::accumulate(first, first + kPanelColumns, 0.0F) / weights;
  }
  return energies;
}

bool packs_to(const PanelLayout& layout, Format format, const void* plain, const float* packed) {
  const Recipe recipe{{format}};
  const PanelParts parts(layout, recipe.encoding);
  const PanelWriter writer(layout, parts, recipe);
  PanelSource source(format, plain);
  std::vector<float> panel(parts.panel_floats);
  for (int64_t i = 0; i < count_panels(layout); ++i, packed += parts.panel_floats) {
    writer.write({layout, parts, i}, source, panel.data());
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
