#include "ops/kernels/formats/rounding.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "ops/kernels/integers.h"

// The loops over the columns of a panel have no branch, so that the compiler uses vectors.
namespace stillrun::kernels {
namespace {

constexpr int kColumns = kPanelColumns;
using Line = std::array<float, kColumns>;

float nearest(float x) {
  constexpr float kNoFraction = 0x1.8p23F;
  return (x + kNoFraction) - kNoFraction;
}

/// NaN gives `low`.
float within(float x, float low, float high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

template <class Body>
Line for_columns(const Body& body) {
  Line line;
  for (int c = 0; c < kColumns; ++c) {
    line[c] = body(c);
  }
  return line;
}

/// Of step `k` and column `c`, in lines whose words hold `steps` steps.
int64_t place_of(int64_t k, int c, int64_t steps) {
  return (k / steps * kColumns + c) * steps + k % steps;
}

template <class Half>
void round_to_halves(const PanelParts& parts, std::span<const Line> steps, float* packed) {
  auto* halves = reinterpret_cast<Half*>(packed);
  for (int64_t k = 0; k < round_up(parts.depth, kDepthUnit); ++k) {
    for (int c = 0; c < kColumns; ++c) {
      halves[place_of(k, c, 2)] = steps[k][c];
    }
  }
}

/// That which takes each column's largest weight to 127. It is NaN if a weight is not finite.
Line choose_scales(std::span<const Line> steps) {
  Line largest{}, zeros{};
  for (const Line& step : steps) {
    largest = for_columns([&](int c) { return std::abs(step[c]) > largest[c] ? std::abs(step[c]) : largest[c]; });
    zeros = for_columns([&](int c) { return zeros[c] + step[c] * 0; });
  }
  return for_columns([&](int c) { return largest[c] / 127 + zeros[c]; });
}

/// Sixteen evenly spaced bytes for each column.
struct Grid {
  Line step, base;

  Line nibbles(const Line& x) const {
    return for_columns([&](int c) { return nearest(within((x[c] - base[c]) / step[c], 0, 15)); });
  }
};

/// Tries the step that spans a run and two that clip its ends, each centred and then moved by its mean error.
Grid fit_grid(std::span<const Line> run) {
  Line low = run[0], high = run[0];
  for (const Line& x : run) {
    low = for_columns([&](int c) { return x[c] < low[c] ? x[c] : low[c]; });
    high = for_columns([&](int c) { return x[c] > high[c] ? x[c] : high[c]; });
  }
  Grid best{};
  Line least;
  least.fill(std::numeric_limits<float>::infinity());
  for (const float offset : {0.49F, -0.51F, -1.51F}) {
    Grid grid{for_columns([&](int c) { return within(nearest((high[c] - low[c]) / 15 + offset), 1, 17); })};
    Line base = for_columns([&](int c) { return (low[c] + high[c] - 15 * grid.step[c]) / 2; });
    for (int round = 0; round < 2; ++round) {
      grid.base = for_columns([&](int c) { return within(nearest(base[c]), -128, 127 - 15 * grid.step[c]); });
      Line sum{}, squares{};
      for (const Line& x : run) {
        const Line nibbles = grid.nibbles(x);
        const Line error = for_columns([&](int c) { return x[c] - nibbles[c] * grid.step[c] - grid.base[c]; });
        sum = for_columns([&](int c) { return sum[c] + error[c]; });
        squares = for_columns([&](int c) { return squares[c] + error[c] * error[c]; });
      }
      for (int c = 0; c < kColumns; ++c) {
        if (squares[c] < least[c]) {
          least[c] = squares[c];
          best.step[c] = grid.step[c];
          best.base[c] = grid.base[c];
        }
        base[c] = grid.base[c] + sum[c] / static_cast<float>(run.size());
      }
    }
  }
  return best;
}

// These two take weights in units of their scales, and leave the bytes that they chose in their place.

void round_to_bytes(std::span<Line> steps, float* packed) {
  auto* bytes = reinterpret_cast<int8_t*>(packed);
  for (int64_t k = 0; k < std::ssize(steps); ++k) {
    steps[k] = for_columns([&](int c) { return nearest(steps[k][c]); });
    for (int c = 0; c < kColumns; ++c) {
      bytes[place_of(k, c, 4)] = static_cast<int8_t>(steps[k][c]);
    }
  }
}

void round_to_nibbles(std::span<Line> steps, float* packed) {
  for (int64_t first = 0; first < std::ssize(steps); first += kNibbleRun) {
    auto* block = reinterpret_cast<uint8_t*>(packed + first / kNibbleBlock * kNibbleBlockLines * kColumns);
    const std::span<Line> run = steps.subspan(first, lesser(kNibbleRun, std::ssize(steps) - first));
    const int64_t start = first % kNibbleBlock;
    const Grid grid = fit_grid(run);
    for (int c = 0; c < kColumns; ++c) {
      block[place_of(start / kNibbleRun * 2, c, 4)] = static_cast<uint8_t>(grid.step[c]);
      block[place_of(start / kNibbleRun * 2 + 1, c, 4)] = static_cast<uint8_t>(static_cast<int8_t>(grid.base[c]));
    }
    for (int64_t i = 0; i < std::ssize(run); ++i) {
      const Line nibbles = grid.nibbles(run[i]);
      run[i] = for_columns([&](int c) { return nibbles[c] * grid.step[c] + grid.base[c]; });
      uint8_t* line = block + (1 + (start + i) / kDepthUnit) * sizeof(Line);
      for (int c = 0; c < kColumns; ++c) {
        line[place_of(i % 4, c, 4)] |= static_cast<uint8_t>(static_cast<int>(nibbles[c]) << (i & 4));
      }
    }
  }
}

/// Divides the weights by their scales, and writes those.
void apply_scales(const PanelParts& parts, std::span<const float> own, std::span<Line> steps, float* packed) {
  const int64_t lines = ceil_div(parts.depth, parts.scale_depth);
  for (int64_t line = 0; line < lines; ++line) {
    const int64_t first = line * parts.scale_depth;
    const std::span<Line> served = steps.subspan(first, lesser(parts.scale_depth, parts.depth - first));
    const Line scales =
        own.empty() ? choose_scales(served)
                    : for_columns([&](int c) { return c * lines < std::ssize(own) ? own[c * lines + line] : 0; });
    std::ranges::copy(scales, packed + parts.scales + line * kColumns);
    const Line divisors = for_columns([&](int c) { return scales[c] == 0 ? 1 : scales[c]; });
    for (Line& step : served) {
      step = for_columns([&](int c) { return within(step[c] / divisors[c], -128, 127); });
    }
  }
}

}  // namespace

void round_panel(const PanelLayout& layout, const PanelParts& parts, const Recipe& recipe, int64_t group,
                 int64_t column, std::span<float> floats, float* packed) {
  const std::span<Line> padded(reinterpret_cast<Line*>(floats.data()), floats.size() / kColumns);
  if (!recipe.encoding.is_integer()) {
    return parts.format == Format::BFloat16 ? round_to_halves<c10::BFloat16>(parts, padded, packed)
                                            : round_to_halves<c10::Half>(parts, padded, packed);
  }
  const std::span<Line> steps = padded.first(parts.depth);
  const auto of_input = [&](const std::vector<float>& values, int64_t k, float otherwise) {
    const int64_t input = k % parts.tap_depth;
    return values.empty() || input >= layout.inputs ? otherwise : values[group * layout.inputs + input];
  };
  for (int64_t k = 0; k < parts.depth && !recipe.factors.empty(); ++k) {
    steps[k] = for_columns([&, factor = of_input(recipe.factors, k, 1)](int c) { return steps[k][c] / factor; });
  }
  // Of each column's result, in units of its scale.
  const auto mean_result = [&] {
    Line sum{};
    for (int64_t k = 0; k < parts.depth && !recipe.means.empty(); ++k) {
      const float mean = of_input(recipe.means, k, 0) * of_input(recipe.factors, k, 1);
      sum = for_columns([&](int c) { return sum[c] + mean * steps[k][c]; });
    }
    return sum;
  };

  std::fill_n(packed, parts.panel_floats, 0.0F);
  const size_t first_scale = (group * layout.columns + column) * ceil_div(parts.depth, parts.scale_depth);
  apply_scales(parts, std::span(recipe.scales).subspan(recipe.scales.empty() ? 0 : first_scale), steps, packed);
  const Line before = mean_result();
  parts.format == Format::Int8 ? round_to_bytes(steps, packed) : round_to_nibbles(steps, packed);
  if (recipe.encoding.takes_quantized()) {
    const Line after = mean_result();
    std::ranges::copy(for_columns([&](int c) { return (before[c] - after[c]) * packed[parts.scales + c]; }),
                      packed + parts.shifts);
  }
}

}  // namespace stillrun::kernels
