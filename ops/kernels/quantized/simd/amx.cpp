#include "ops/kernels/product/simd/lanes.h"
#include "ops/kernels/quantized/amx_loops.h"

#if defined(__x86_64__) && STILLRUN_LANES == 16
#include "ops/kernels/quantized/simd/amx_instructions.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

// Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the panels.

/// Calls `body(tile, row, column)` for the sums of so many tiles down and across.
template <int kDown, int kAcross, class Body>
STILLRUN_INLINE void for_each_sum(Body body) {
  for_each_index<kDown * kAcross>([&]<int kIndex>(Index<kIndex>) __attribute__((always_inline)) {
    body(Index<kIndex / kAcross * 2 + kIndex % kAcross>{}, kIndex / kAcross * kAmxSide, kIndex % kAcross * kAmxSide);
  });
}

template <Dot kDot, int kDown, int kAcross>
STILLRUN_INLINE void add_depth(const WordProduct& product, int64_t row, int64_t column, int64_t begin, int64_t end) {
  const int64_t a_stride = product.a_stride, panel_stride = product.panel_stride, last = product.depth - kAmxSide;
  const float* const a = product.a + row * a_stride;
  const float* const panel = product.b + column / kPanelColumns * panel_stride;
  for (int64_t k = begin; k < end; k += kAmxSide) {
    const float* const b = panel + lesser(k, last) * kPanelColumns;
    tile::load<4>(a + k, a_stride);
    tile::load<6>(b, kPanelColumns);
    tile::multiply<kDot, 0, 4, 6>();
    if constexpr (kAcross == 2) {
      tile::load<7>(b + panel_stride, kPanelColumns);
      tile::multiply<kDot, 1, 4, 7>();
    }
    if constexpr (kDown == 2) {
      tile::load<5>(a + kAmxSide * a_stride + k, a_stride);
      tile::multiply<kDot, 2, 5, 6>();
      if constexpr (kAcross == 2) {
        tile::multiply<kDot, 3, 5, 7>();
      }
    }
  }
}

/// Calls `body(down, across, row, column)` so as to cover the output with squares of up to four tiles.
template <class Body>
STILLRUN_INLINE void for_each_square(const WordProduct& product, Body body) {
  for (int64_t row = 0; row < product.rows; row += kAmxRows) {
    for (int64_t column = 0; column < product.columns; column += 2 * kPanelColumns) {
      const auto across = [&](auto down) {
        product.columns - column > kPanelColumns ? body(down, Index<2>{}, row, column)
                                                 : body(down, Index<1>{}, row, column);
      };
      product.rows - row > kAmxSide ? across(Index<2>{}) : across(Index<1>{});
    }
  }
}

void multiply_bfloat16(const WordProduct& product) {
  for_each_square(product, [&]<int kDown, int kAcross>(Index<kDown>, Index<kAcross>, int64_t row, int64_t column) {
    const int64_t stride = product.out_stride;
    float* const out = product.out + row * stride + column;
    for_each_sum<kDown, kAcross>([&]<int kTile>(Index<kTile>, int y, int x) {
      product.accumulates ? tile::load<kTile>(out + y * stride + x, stride) : tile::zero<kTile>();
    });
    add_depth<Dot::BFloat16, kDown, kAcross>(product, row, column, 0, product.depth);
    for_each_sum<kDown, kAcross>(
        [&]<int kTile>(Index<kTile>, int y, int x) { tile::store<kTile>(out + y * stride + x, stride); });
  });
}

/// Adds the sums of one group to the output, by the same arithmetic as the vectors' tile.
template <int kAcross>
STILLRUN_INLINE void add_group(const float (*sums)[kAmxRows], const WordProduct& product, const ByteScales& scales,
                               int64_t first_row, int64_t column, int64_t group) {
  Words of_columns[kAcross] = {};
  for (int v = 0; scales.sums != nullptr && v < kAcross; ++v) {
    of_columns[v] = load_words(scales.sums + (column / kPanelColumns + v) * scales.sums_stride + group * kPanelColumns);
  }
  for (int64_t row = first_row; row < lesser(first_row + kAmxRows, product.rows); ++row) {
    const QuantParams own = scales.rows[row][group];
    const Vec scale = splat(own.scale * scales.gain);
    STILLRUN_UNROLL
    for (int v = 0; v < kAcross; ++v) {
      const Words sum =
          load_words(sums[row - first_row] + v * kLanes) + of_columns[v] * static_cast<uint32_t>(own.zero);
      float* const out = product.out + row * product.out_stride + column + v * kLanes;
      store(out, group == 0 ? to_floats(as<Ints>(sum)) * scale : fma(to_floats(as<Ints>(sum)), scale, load(out)));
    }
  }
}

void multiply_bytes(const WordProduct& product, const ByteScales& scales) {
  for_each_square(product, [&]<int kDown, int kAcross>(Index<kDown>, Index<kAcross>, int64_t row, int64_t column) {
    alignas(64) float sums[kAmxRows][kAmxRows];
    for (int64_t k = 0, group = 0; k < product.depth; k += scales.group, ++group) {
      for_each_sum<kDown, kAcross>([]<int kTile>(Index<kTile>, int, int) { tile::zero<kTile>(); });
      add_depth<Dot::Vnni, kDown, kAcross>(product, row, column, k, lesser(k + scales.group, product.depth));
      for_each_sum<kDown, kAcross>(
          [&]<int kTile>(Index<kTile>, int y, int x) { tile::store<kTile>(sums[y] + x, kAmxRows); });
      add_group<kAcross>(sums, product, scales, row, column, group);
    }
  });
}

constexpr AmxLoops kLoops{tile::configure, tile::release, multiply_bfloat16, multiply_bytes, tile::kIsModelled};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const AmxLoops& compiled_loops<AmxLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
#endif
