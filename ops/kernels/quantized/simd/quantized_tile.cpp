#include "ops/kernels/formats/simd/nibbles.h"
#include "ops/kernels/product/simd/finish.h"
#include "ops/kernels/quantized/simd/dots.h"
#include "ops/kernels/quantized/simd/encode.h"
#include "ops/kernels/quantized/simd/stream.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

constexpr int kPanel = kPanelColumns;

/// NEON has no room for a whole tile beside widened operands.
constexpr int widest_quantized(Dot dot, int rows) {
  const int most = rows <= kStreamingRows ? 8 : 4;
  return lesser(widest(rows), kPicksLanes && dot == Dot::Widened ? most / 2 : most);
}

template <int Rows, int Vectors>
using Tile = Vec[Rows][Vectors];

/// Of vector `v` of a tile, from its first.
constexpr int64_t offset_of(int v, int64_t panel_stride) {
  return v * kLanes / kPanel * panel_stride + v * kLanes % kPanel;
}

/// From a place in a panel that a tile streams, to what it will need in a while: at the end, the next tile's panel.
template <int Vectors>
STILLRUN_INLINE int64_t stream_ahead(int64_t place, int64_t panel_stride) {
  constexpr int64_t kDistance = 2 * kNibbleBlockLines * kPanel;
  return kDistance + (place + kDistance < panel_stride ? 0 : (ceil_div(Vectors * kLanes, kPanel) - 1) * panel_stride);
}

template <Dot kDot, int Rows, int Vectors>
STILLRUN_INLINE void add_segment(Ints (&sums)[Rows][Vectors], const QuantizedStrip& strip, const Segment& segment,
                                 const float* b, uintptr_t& ahead) {
  const int64_t panel_stride = strip.panel_stride, ahead_step = strip.prefetch_step;
  const float* a[Rows];
  STILLRUN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    a[row] = strip.a[row] + segment.a_offset + segment.depth;
  }
  b += segment.b_offset;
  int64_t k = -segment.depth;
  const auto prefetch = [&]() __attribute__((always_inline)) {
    if constexpr (Rows > kStreamingRows) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += ahead_step;
    } else {
      const int64_t distance = stream_ahead<Vectors>(segment.b_offset + (segment.depth + k) * kPanel, panel_stride);
      STILLRUN_UNROLL
      for (int v = 0; v < Vectors; v += kPanel / kLanes) {
        __builtin_prefetch(b + offset_of(v, panel_stride) + distance, 0, 2);
      }
    }
  };
  if constexpr (kDotPicksLanes<kDot>) {
    while (k <= -kLanes) {
      Words quantized[Rows];
      for_each_register<Rows, 1>([&](int row, int) { quantized[row] = biased<kDot>(load_words(a[row] + k)); });
      for_each_index<kLanes>([&](auto lane) __attribute__((always_inline)) {
        prefetch();
        for_each_register<Vectors, Rows>([&](int v, int row) __attribute__((always_inline)) {
          sums[row][v] =
              dot_by_lane<kDot>(sums[row][v], quantized[row], lane, load_words(b + offset_of(v, panel_stride)));
        });
        b += kPanel;
        ++k;
      });
    }
    if (k == 0) {
      return;
    }
  }
  do {
    prefetch();
    Words weights[Vectors];
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      weights[v] = load_words(b + offset_of(v, panel_stride));
    }
    for_each_register<Rows, Vectors>([&](int row, int v) __attribute__((always_inline)) {
      add_dot<kDot>(sums[row][v], biased<kDot>(splat_word(a[row] + k)), weights[v]);
    });
    b += kPanel;
  } while (++k != 0);
}

/// Multiplies by one word of a run of activations.
template <Dot kDot, int kWord>
STILLRUN_INLINE void add_word(Ints& sums, const float* run, Words weights) {
  if constexpr (kDotPicksLanes<kDot>) {
    const Words quantized = biased<kDot>(load_words(run + kWord / kLanes * kLanes));
    sums = dot_by_lane<kDot>(sums, quantized, Index<kWord % kLanes>{}, weights);
  } else {
    add_dot<kDot>(sums, biased<kDot>(splat_word(run + kWord)), weights);
  }
}

template <Dot kDot, int Rows, int Vectors>
STILLRUN_INLINE void add_nibbles(Ints (&sums)[Rows][Vectors], const QuantizedStrip& strip, const Segment& segment,
                                 const float* b) {
  constexpr int kRunWords = kNibbleRun / 4;
  uint64_t run = static_cast<uint64_t>(segment.b_offset) / kPanel / kRunWords;
  for (int64_t k = segment.a_offset; k < segment.a_offset + segment.depth; k += kRunWords, ++run) {
    const auto start = static_cast<int64_t>(run / 2 * kNibbleBlockLines * kPanel);
    const int64_t ahead =
        stream_ahead<Vectors>(start, strip.panel_stride) + static_cast<int64_t>(run % 2) * kRunLines * kPanel;
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const float* block = b + offset_of(v, strip.panel_stride) + start;
      STILLRUN_UNROLL
      for (int line = 0; line <= kRunLines; ++line) {
        if (v * kLanes % kPanel == 0) {
          __builtin_prefetch(block + ahead + line * kPanel, 0, 2);
        }
      }
      const Run grid = Run::of(block, run % 2);
      for_each_index<kRunLines>([&]<int kLine>(Index<kLine>) __attribute__((always_inline)) {
        const Words nibbles = load_words(block + (1 + run % 2 * kRunLines + kLine) * kPanel);
        const Words first = grid.bytes(nibbles), second = grid.bytes(nibbles >> 4);
        STILLRUN_UNROLL
        for (int row = 0; row < Rows; ++row) {
          add_word<kDot, 2 * kLine>(sums[row][v], strip.a[row] + k, first);
          add_word<kDot, 2 * kLine + 1>(sums[row][v], strip.a[row] + k, second);
        }
      });
    }
  }
}

/// The integer sums of a group take all the registers, so the totals over the groups wait in memory.
template <Dot kDot, int Rows, int Vectors>
[[gnu::noinline]] void multiply_tile(const QuantizedStrip& strip, int64_t column, uintptr_t& prefetch,
                                     Tile<Rows, Vectors>& totals) {
  const int64_t panel = static_cast<uint64_t>(column) / kPanel, lane = column - panel * kPanel;
  const Segment* segment = strip.segments;
  uintptr_t ahead = prefetch;
  for (int64_t group = 0; group < strip.groups; ++group) {
    Ints sums[Rows][Vectors];
    if (kDot != Dot::BFloat16 && strip.sums != nullptr) {
      const float* line = strip.sums + panel * strip.sums_stride + group * kPanel + lane;
      for_each_register<Rows, Vectors>([&](int row, int v) __attribute__((always_inline)) {
        const auto zero = static_cast<uint32_t>(strip.a_scales[row][group].zero - bias_of_bytes(kDot));
        sums[row][v] = as<Ints>(load_words(line + offset_of(v, strip.sums_stride)) * zero);
      });
    } else {
      for_each_register<Rows, Vectors>([&](int row, int v) { sums[row][v] = Ints{}; });
    }
    const Segment* const end = segment + strip.segment_count;
    const float* const b = strip.b + panel * strip.panel_stride + lane;
    do {
      if constexpr (Rows <= kStreamingRows && kDot != Dot::BFloat16) {
        if (strip.reads_nibbles) {
          add_nibbles<kDot>(sums, strip, *segment, b);
          continue;
        }
      }
      add_segment<kDot>(sums, strip, *segment, b, ahead);
    } while (++segment != end);

    const auto scale = [&](int row) __attribute__((always_inline)) {
      return splat(strip.a_scales[row][group].scale * strip.a_gain);
    };
    if constexpr (kDot == Dot::BFloat16) {
      for_each_register<Rows, Vectors>([&](int row, int v) { totals[row][v] = from_bits(sums[row][v]); });
    } else if (group == 0) {
      for_each_register<Rows, Vectors>([&](int row, int v) { totals[row][v] = to_floats(sums[row][v]) * scale(row); });
    } else {
      for_each_register<Rows, Vectors>(
          [&](int row, int v) { totals[row][v] = fma(to_floats(sums[row][v]), scale(row), totals[row][v]); });
    }
  }
  prefetch = ahead;
}

template <int Rows, int Vectors>
STILLRUN_INLINE void add_quantized(Tile<Rows, Vectors>& sums, const QuantizedStrip& strip, int64_t column,
                                   int64_t last) {
  for_each_register<Rows, Vectors>([&](int row, int v) __attribute__((always_inline)) {
    const QuantParams of_row = *strip.addend_scales[row];
    const auto* quantized = reinterpret_cast<const uint8_t*>(strip.addend[row]) + column + v * kLanes;
    const Vec value = fma(to_floats(load_bytes(quantized, 1, v == Vectors - 1 ? last : kLanes)), splat(of_row.scale),
                          splat(-of_row.scale * static_cast<float>(of_row.zero)));
    sums[row][v] = fma(value, load(strip.decode + column + v * kLanes), sums[row][v]);
  });
}

/// For a row of a tile that has a value beyond its scale, or one that is not finite.
[[gnu::noinline, gnu::cold]] void report_row(const QuantizedStrip& strip, int row, const Vec* values, int vectors) {
  Excess excess;
  Vec zeros{};
  for (int v = 0; v < vectors; ++v) {
    zeros = watch(zeros, values[v]);
    excess.add(strip.is_rectified ? at_least(values[v], Vec{}) : values[v], splat(strip.out_top));
  }
  if (any(zeros != zeros)) {
    spoil(*strip.out_scales[row]);
  } else if (strip.clipping != nullptr && excess.is_clipping()) {
    excess.report(strip.clipping[strip.out_scales[row] - strip.first_out_scale]);
  }
}

/// Takes the values to steps of their scales.
template <int Rows, int Vectors>
STILLRUN_INLINE void to_steps(Tile<Rows, Vectors>& sums, const QuantizedStrip& strip, int64_t column) {
  if (strip.widened_from == 0) [[likely]] {
    const Vec zero = splat(strip.out_zero);
    for_each_register<Vectors, Rows>([&](int v, int row) __attribute__((always_inline)) {
      sums[row][v] = fma(sums[row][v], load(strip.encode + column + v * kLanes), zero);
    });
    return;
  }
  for_each_register<Rows, 1>([&](int row, int) __attribute__((always_inline)) {
    const QuantParams own = load_scale(*strip.out_scales[row]);
    const Vec ratio = splat(strip.widened_from / own.scale), zero = splat(static_cast<float>(own.zero));
    for_each_register<1, Vectors>([&](int, int v) __attribute__((always_inline)) {
      sums[row][v] = fma(sums[row][v] * ratio, load(strip.encode + column + v * kLanes), zero);
    });
  });
}

template <int Rows, int Vectors>
STILLRUN_INLINE void encode(Tile<Rows, Vectors>& sums, const QuantizedStrip& strip, int64_t column, int64_t last) {
  if (last < kLanes) {
    for_each_register<Rows, 1>(
        [&](int row, int) { sums[row][Vectors - 1] = first_lanes(sums[row][Vectors - 1], last, Vec{}); });
  }
  to_steps(sums, strip, column);
  const Vec top = splat(strip.out_top);
  const bool is_rectified = strip.is_rectified;
  Vec most{}, zeros{};
  STILLRUN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    uint8_t* const quantized = reinterpret_cast<uint8_t*>(strip.out[row]) + column;
    Vec high = sums[row][0], total = sums[row][0];  // A sum is not finite if a term is not.
    STILLRUN_UNROLL
    for (int v = 1; v < Vectors; ++v) {
      high = at_least(high, sums[row][v]);
      total += sums[row][v];
    }
    most = at_least(most, high);
    zeros = watch(zeros, total);
    if (last >= kLanes) [[likely]] {
      store_quantized(quantized, sums[row], top);
    } else {
      STILLRUN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        store_quantized(quantized + v * kLanes, sums[row][v], top, v == Vectors - 1 ? last : kLanes);
      }
    }
  }
  if (!is_rectified) {
    for_each_register<Rows, 1>([&](int row, int) __attribute__((always_inline)) {
      Vec low = sums[row][0];
      for_each_register<1, Vectors>([&](int, int v) { low = at_most(low, sums[row][v]); });
      most = at_least(most, top - low);
    });
  }
  if (any(~(most + zeros <= top + 1))) [[unlikely]] {
    Tile<Rows, Vectors> values;
    for_each_register<Rows, Vectors>([&](int row, int v) { values[row][v] = sums[row][v]; });
    for (int row = 0; row < Rows; ++row) {
      report_row(strip, row, values[row], Vectors);
    }
  }
}

template <int Rows, int Vectors>
[[gnu::noinline]] void finish_tile(const Tile<Rows, Vectors>& totals, const QuantizedStrip& strip, int64_t column) {
  static constexpr const float* kNoAddend[1] = {};
  const int64_t last = strip.end - column - (Vectors - 1) * kLanes;
  Tile<Rows, Vectors> sums;
  for_each_register<Rows, Vectors>([&](int row, int v) __attribute__((always_inline)) {
    sums[row][v] = fma(totals[row][v], load(strip.scale + column + v * kLanes), load(strip.bias + column + v * kLanes));
  });
  if (strip.decode != nullptr) {
    add_quantized(sums, strip, column, last);
  }
  apply_addend_and_activation(sums, *strip.finish, strip.decode != nullptr ? kNoAddend : strip.addend, column, last);
  if (strip.encode != nullptr) {
    encode(sums, strip, column, last);
  } else {
    store_floats(sums, strip.out, column, last);
  }
}

/// The epilogue would otherwise wait for these, with nothing to multiply meanwhile.
template <int Rows, int Vectors>
STILLRUN_INLINE void prefetch_rows(const float* const* rows, int64_t column, bool are_quantized) {
  STILLRUN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    if (are_quantized) {
      __builtin_prefetch(reinterpret_cast<const uint8_t*>(rows[row]) + column, 0, 3);
      continue;
    }
    STILLRUN_UNROLL
    for (int i = 0; i < Vectors * kLanes; i += kLineFloats) {
      __builtin_prefetch(rows[row] + column + i, 0, 3);
    }
  }
}

template <Dot kDot, int Rows, int Vectors>
STILLRUN_INLINE void multiply_from(const QuantizedStrip& strip, int64_t column, uintptr_t& prefetch) {
  for (; strip.end - column > (Vectors - 1) * kLanes; column += Vectors * kLanes) {
    prefetch_rows<Rows, Vectors>(strip.out, column, strip.encode != nullptr);
    if (strip.addend[0] != nullptr) {
      prefetch_rows<Rows, Vectors>(strip.addend, column, strip.decode != nullptr);
    }
    Tile<Rows, Vectors> totals;
    multiply_tile<kDot, Rows, Vectors>(strip, column, prefetch, totals);
    finish_tile<Rows, Vectors>(totals, strip, column);
  }
  if constexpr (Vectors > 1) {
    multiply_from<kDot, Rows, Vectors / 2>(strip, column, prefetch);
  }
}

template <Dot kDot, int Rows>
void multiply(const QuantizedStrip& strip) {
  auto prefetch = reinterpret_cast<uintptr_t>(strip.prefetch);
  multiply_from<kDot, Rows, widest_quantized(kDot, Rows)>(strip, strip.begin, prefetch);
}

template <Dot kDot>
constexpr QuantizedLoops::ByRows by_rows() {
  QuantizedLoops::ByRows loops{.exists = kHasDot<kDot>};
  [&]<int... kRows>(Index<kRows>...) {
    if constexpr (kHasDot<kDot>) {
      ((loops.multiply[kRows] = multiply<kDot, kRows>), ...);
    }
    if constexpr (kHasDot<kDot> && kLanes >= 8) {  // Every CPU of AMD's that matters has AVX2.
      ((loops.stream[kRows] = stream<kDot, kRows>), ...);
    }
  }
  (Index<1>{}, Index<2>{}, Index<3>{}, Index<4>{}, Index<5>{}, Index<6>{});
  if constexpr (kHasDot<kDot> && kLanes == kPanel) {  // Each row's sums take one register.
    for (int rows = kTileRows + 1; rows <= kMostStreamedRows; ++rows) {
      loops.stream[rows] = rows <= 8 ? stream<kDot, 8> : rows <= 12 ? stream<kDot, 12> : stream<kDot, 16>;
    }
  }
  return loops;
}

template <int Rows, int Vectors = widest_quantized(Dot::Vnni, Rows)>
STILLRUN_INLINE void finish_from(const QuantizedStrip& strip, int64_t column) {
  for (; strip.end - column > (Vectors - 1) * kLanes; column += Vectors * kLanes) {
    Tile<Rows, Vectors> totals;
    for_each_register<Rows, Vectors>([&](int row, int v) __attribute__((always_inline)) {
      totals[row][v] = load(strip.partial + row * strip.partial_stride + column + v * kLanes);
    });
    finish_tile<Rows, Vectors>(totals, strip, column);
  }
  if constexpr (Vectors > 1) {
    finish_from<Rows, Vectors / 2>(strip, column);
  }
}

template <int Rows>
void finish(const QuantizedStrip& strip) {
  finish_from<Rows>(strip, strip.begin);
}

void combine(const ColumnFactors& factors, float* scale, float* bias) {
  for (int64_t column = 0; column < factors.columns; column += kLanes) {
    const int64_t left = factors.columns - column;
    const Vec factor = factors.alpha * (factors.scale != nullptr ? load_up_to(factors.scale + column, left) : splat(1));
    const Vec term = factors.bias != nullptr ? load_up_to(factors.bias + column, left) : Vec{};
    const float* own =
        factors.scales == nullptr ? nullptr : factors.scales + column / kPanel * factors.panel_stride + column % kPanel;
    store(scale + column, own != nullptr ? factor * load(own) * factors.gain : factor);
    store(bias + column, own != nullptr ? fma(factor, load(own + kPanel), term) : term);
  }
}

constexpr QuantizedLoops kLoops{
    .lanes = kLanes,
    .width = greater(widest_quantized(Dot::Vnni, kTileRows) * kLanes, kPanel),
    .dots = {by_rows<Dot::Widened>(), by_rows<Dot::SevenBits>(), by_rows<Dot::Vnni>(), by_rows<Dot::Signed>(),
             by_rows<Dot::BFloat16>()},
    .finish = {nullptr, finish<1>, finish<2>, finish<3>, finish<4>, finish<5>, finish<6>},
    .combine = combine,
};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const QuantizedLoops& compiled_loops<QuantizedLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
