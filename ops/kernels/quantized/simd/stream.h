#pragma once

// The loop of a step of decoding: a few rows by weights that come from memory, in the order in which they lie.

#include "ops/kernels/formats/simd/nibbles.h"
#include "ops/kernels/product/simd/finish.h"
#include "ops/kernels/quantized/simd/dots.h"

namespace stillrun::kernels::STILLRUN_ISA {

/// The sums of one panel. With few of them, the depth is dealt out among copies, so that none waits for its last dot.
template <Dot kDot, int Rows>
struct PanelSums {
  static constexpr int kVectors = kPanelColumns / kLanes;
  static constexpr int kCopies = Rows * kVectors <= 2 ? 4 : Rows * kVectors <= 6 ? 2 : 1;

  /// So far ahead that the stream runs on through an epilogue.
  static constexpr int64_t kAhead = 112 * kLineFloats;

  STILLRUN_INLINE void add(int copy, int v, int64_t k, Words weights) {
    STILLRUN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      add_dot<kDot>(sums[copy % kCopies][row][v], biased<kDot>(splat_word(a[row] + k)), weights);
    }
  }

  STILLRUN_INLINE void add_lines(const float* panel, int64_t k, int64_t end) {
    const auto add_line = [&](int copy, int64_t line) __attribute__((always_inline)) {
      __builtin_prefetch(panel + line * kPanelColumns + kAhead, 0, 3);
      STILLRUN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        add(copy, v, line, load_words(panel + line * kPanelColumns + v * kLanes));
      }
    };
    for (; end - k >= 4; k += 4) {
      for_each_register<1, 4>([&](int, int copy) __attribute__((always_inline)) { add_line(copy, k + copy); });
    }
    for (; k < end; ++k) {
      add_line(0, k);
    }
  }

  STILLRUN_INLINE void add_nibbles(const float* panel, int64_t k, int64_t end) {
    constexpr int kRunWords = kNibbleRun / 4;
    for (auto run = static_cast<uint64_t>(k) / kRunWords; k < end; k += kRunWords, ++run) {
      const float* const block = panel + run / 2 * kNibbleBlockLines * kPanelColumns;
      const float* const lines = block + (1 + run % 2 * kRunLines) * kPanelColumns;
      for_each_register<1, kRunLines + 1>([&](int, int line) __attribute__((always_inline)) {
        __builtin_prefetch(lines + line * kPanelColumns + kAhead, 0, 3);
      });
      STILLRUN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Run grid = Run::of(block + v * kLanes, run % 2);
        STILLRUN_UNROLL
        for (int line = 0; line < kRunLines; ++line) {
          const Words nibbles = load_words(lines + line * kPanelColumns + v * kLanes);
          add(2 * line, v, k + 2 * line, grid.bytes(nibbles));
          add(2 * line + 1, v, k + 2 * line + 1, grid.bytes(nibbles >> 4));
        }
      }
    }
  }

  STILLRUN_INLINE Vec total(int row, int v) const {
    Ints all = sums[0][row][v];
    STILLRUN_UNROLL
    for (int copy = 1; copy < kCopies; ++copy) {
      all = kDot == Dot::BFloat16 ? bits(from_bits(all) + from_bits(sums[copy][row][v]))
                                  : as<Ints>(as<Words>(all) + as<Words>(sums[copy][row][v]));
    }
    return kDot == Dot::BFloat16 ? from_bits(all) : to_floats(all);
  }

  const float* const* a;
  Ints sums[kCopies][Rows][kVectors] = {};
};

template <Dot kDot, int Rows>
void stream(const QuantizedStrip& strip, const StreamedRows& rows, float* totals) {
  using Sums = PanelSums<kDot, Rows>;
  const float* a[Rows];
  for_each_register<Rows, 1>([&](int row, int) { a[row] = rows.a[row]; });
  const float *panel = strip.b, *of_columns = strip.sums;
  for (int64_t column = 0; column < strip.end; column += kPanelColumns, panel += strip.panel_stride) {
    for (int64_t group = 0; group < strip.groups; ++group) {
      Sums own{a};
      if (kDot != Dot::BFloat16 && of_columns != nullptr) {
        __builtin_prefetch(of_columns + Sums::kAhead / 4, 0, 3);
        for_each_register<Rows, Sums::kVectors>([&](int row, int v) __attribute__((always_inline)) {
          const auto zero = static_cast<uint32_t>(rows.a_scales[row][group].zero - bias_of_bytes(kDot));
          own.sums[0][row][v] = as<Ints>(load_words(of_columns + v * kLanes) * zero);
        });
        of_columns += kPanelColumns;
      }
      const int64_t first = strip.segments[group].a_offset, end = first + strip.segments[group].depth;
      kDot != Dot::BFloat16&& strip.reads_nibbles ? own.add_nibbles(panel, first, end)
                                                  : own.add_lines(panel, first, end);
      for_each_register<Rows, Sums::kVectors>([&](int row, int v) __attribute__((always_inline)) {
        float* const total = totals + row * strip.partial_stride + column + v * kLanes;
        const Vec scale = splat(kDot == Dot::BFloat16 ? 1 : rows.a_scales[row][group].scale * strip.a_gain);
        store(total, group == 0 ? own.total(row, v) * scale : fma(own.total(row, v), scale, load(total)));
      });
    }
    for_each_register<1, 2>([&](int, int line) __attribute__((always_inline)) {  // Those of its scales.
      __builtin_prefetch(panel + strip.panel_stride - (line + 1) * kPanelColumns + Sums::kAhead, 0, 3);
    });
  }
}

}  // namespace stillrun::kernels::STILLRUN_ISA
