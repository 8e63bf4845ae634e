#include "ops/kernels/formats/rounding.h"

#include "ops/kernels/simd/words.h"

// Each function works on one vector of a panel's columns, so its pointers advance by a line for each step of the depth.
namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

constexpr int64_t kLine = kPanelColumns;

STILLRUN_INLINE Vec nearest(Vec x) {
  constexpr float kNoFraction = 0x1.8p23F;
  return (x + kNoFraction) - kNoFraction;
}

/// NaN gives `low`.
STILLRUN_INLINE Vec within(Vec x, Vec low, Vec high) {
  return at_most(at_least(low, x), high);
}

STILLRUN_INLINE Words low_byte(Vec whole) {
  return as<Words>(__builtin_convertvector(whole, Ints)) & 0xff;
}

STILLRUN_INLINE void add_bits(float* to, Words x) {
  store(to, as<Vec>(load_words(to) | x));
}

template <Words (*kNarrow)(Vec)>
void round_to_halves(const float* steps, int64_t depth, float* packed) {
  for (int64_t k = 0; k < round_up(depth, kDepthUnit); k += 2) {
    const Words pair = kNarrow(load(steps + k * kLine)) | kNarrow(load(steps + (k + 1) * kLine)) << 16;
    store(packed + k / 2 * kLine, as<Vec>(pair));
  }
}

/// That which takes each column's largest weight to 127. It is NaN if a weight is not finite.
Vec choose_scales(const float* steps, int64_t count) {
  Vec largest{}, zeros{};
  for (int64_t k = 0; k < count; ++k) {
    const Vec x = load(steps + k * kLine);
    largest = at_least(largest, from_bits(bits(x) & 0x7fffffff));
    zeros += x * 0;
  }
  return largest / 127 + zeros;
}

/// Sixteen evenly spaced bytes for each column.
struct Grid {
  Vec step, base, inverse;

  STILLRUN_INLINE Vec nibble(Vec x) const { return nearest(within((x - base) * inverse, Vec{}, splat(15))); }
};

/// Tries the step that spans a run and two that clip its ends, each centred and then moved by its mean error.
Grid fit_grid(const float* run, int64_t count) {
  Vec low = load(run), high = low;
  for (int64_t k = 1; k < count; ++k) {
    low = at_most(low, load(run + k * kLine));
    high = at_least(high, load(run + k * kLine));
  }
  Grid best{};
  Vec least = splat(kInfinity);
  constexpr float kOffsets[] = {0.49F, -0.51F, -1.51F};
  for (const float offset : kOffsets) {
    const Vec step = within(nearest((high - low) / 15 + offset), splat(1), splat(17));
    Vec base = (low + high - 15 * step) / 2;
    for (int round = 0; round < 2; ++round) {
      const Grid grid{step, within(nearest(base), splat(-128), 127 - 15 * step), 1 / step};
      Vec sum{}, squares{};
      for (int64_t k = 0; k < count; ++k) {
        const Vec x = load(run + k * kLine), error = x - grid.nibble(x) * step - grid.base;
        sum += error;
        squares += error * error;
      }
      const Ints is_better = squares < least;
      least = is_better ? squares : least;
      best = {is_better ? step : best.step, is_better ? grid.base : best.base, is_better ? grid.inverse : best.inverse};
      base = grid.base + sum / static_cast<float>(count);
    }
  }
  return best;
}

// These two take weights in units of their scales, and leave the bytes that they chose in their place.

void round_to_bytes(float* steps, int64_t depth, float* packed) {
  for (int64_t k = 0; k < depth; ++k) {
    const Vec byte = nearest(load(steps + k * kLine));
    store(steps + k * kLine, byte);
    add_bits(packed + k / 4 * kLine, low_byte(byte) << static_cast<int>(k % 4 * 8));
  }
}

void round_to_nibbles(float* steps, int64_t depth, float* packed) {
  for (int64_t first = 0; first < depth; first += kNibbleRun) {
    float* const block = packed + first / kNibbleBlock * kNibbleBlockLines * kLine;
    const int64_t count = lesser(kNibbleRun, depth - first), start = first % kNibbleBlock;
    const Grid grid = fit_grid(steps + first * kLine, count);
    add_bits(block, (low_byte(grid.step) | low_byte(grid.base) << 8) << (start == 0 ? 0 : 16));
    for (int i = 0; i < count; ++i) {
      float* const step = steps + (first + i) * kLine;
      const Vec nibble = grid.nibble(load(step));
      store(step, nibble * grid.step + grid.base);
      add_bits(block + (1 + (start + i) / kDepthUnit) * kLine, low_byte(nibble) << (i % 4 * 8 + (i & 4)));
    }
  }
}

/// Divides the weights by their scales, and writes those.
void apply_scales(const PanelRounding& rounding, float* steps, float* packed) {
  const PanelParts& parts = rounding.parts;
  for (int64_t first = 0, line = parts.scales; first < parts.depth; first += parts.scale_depth, line += kLine) {
    const int64_t count = lesser(parts.scale_depth, parts.depth - first);
    const Vec scales = rounding.has_scales ? load(packed + line) : choose_scales(steps + first * kLine, count);
    const Vec divisors = scales == 0 ? splat(1) : scales;
    store(packed + line, scales);
    for (int64_t k = first; k < first + count; ++k) {
      store(steps + k * kLine, within(load(steps + k * kLine) / divisors, splat(-128), splat(127)));
    }
  }
}

/// Of each column's result, in units of its scale.
Vec mean_result(const PanelRounding& rounding, const float* steps) {
  Vec sum{};
  for (int64_t k = 0; rounding.means && k < rounding.parts.depth; ++k) {
    sum += rounding.means[k] * load(steps + k * kLine);
  }
  return sum;
}

void round_to_integers(const PanelRounding& rounding, float* steps, float* packed) {
  const PanelParts& parts = rounding.parts;
  for (int64_t k = 0; rounding.factors && k < parts.depth; ++k) {
    store(steps + k * kLine, load(steps + k * kLine) / rounding.factors[k]);
  }
  apply_scales(rounding, steps, packed);
  const Vec before = mean_result(rounding, steps);
  (parts.format == Format::Int8 ? round_to_bytes : round_to_nibbles)(steps, parts.depth, packed);
  if (rounding.has_shifts) {
    store(packed + parts.shifts, (before - mean_result(rounding, steps)) * load(packed + parts.scales));
  }
}

void round_panel(const PanelRounding& rounding, float* floats, float* packed) {
  for (int lane = 0; lane < kLine; lane += kLanes) {
    if (rounding.parts.format == Format::BFloat16) {
      round_to_halves<to_bfloat16>(floats + lane, rounding.parts.depth, packed + lane);
    } else if (rounding.parts.format == Format::Float16) {
      round_to_halves<to_float16>(floats + lane, rounding.parts.depth, packed + lane);
    } else {
      round_to_integers(rounding, floats + lane, packed + lane);
    }
  }
}

void add_energies(const float* floats, int64_t depth, float* energies) {
  for (int lane = 0; lane < kLine; lane += kLanes) {
    Vec total{};
    for (int64_t i = lane; i < depth * kLine; i += kLine) {
      total += load(floats + i) * load(floats + i);
    }
    const Ints counts = (total > 1e-30F) & (total < kInfinity);
    const Vec inverse = static_cast<float>(depth) / total;
    for (int64_t i = lane; i < depth * kLine; i += kLine) {
      store(energies + i, load(energies + i) + (counts ? load(floats + i) * load(floats + i) * inverse : Vec{}));
    }
  }
}

void widen_plain(Format format, const uint16_t* halves, int64_t count, float* floats) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Words x = load_halves(halves + i, 1, count - i);
    store_up_to(floats + i, format == Format::BFloat16 ? from_bfloat16(x) : from_float16(x), count - i);
  }
}

constexpr RoundingLoops kLoops{round_panel, add_energies, widen_plain};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const RoundingLoops& compiled_loops<RoundingLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
