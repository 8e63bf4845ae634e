#include "ops/kernels/attention/bfloat16_loops.h"
#include "ops/kernels/product/simd/finish.h"
#include "ops/kernels/quantized/simd/dots.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

void round_rows(const Matrix& rows, float* to, int64_t words) {
  for (int64_t row = 0; row < rows.rows; ++row) {
    round_row(rows.data + row * rows.row_stride, rows.columns, to + row * words, words);
  }
}

template <int First>
constexpr int in_turn(int lane) {
  return First + lane / 2 + lane % 2 * kLanes;
}

void pair_rows(const Matrix& rows, int64_t lines, float* panels, int64_t panel_stride) {
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t column = 0; column < rows.columns; column += kLanes) {
      const auto read = [&](int64_t row) {
        return row < rows.rows ? load_up_to(rows.data + row * rows.row_stride + column, rows.columns - column) : Vec{};
      };
      const Vec even = read(2 * line), odd = read(2 * line + 1);
      store(panels + column / kPanelColumns * panel_stride + line * kPanelColumns + column % kPanelColumns,
            as<Vec>(to_bfloat16_pairs(shuffle<in_turn<0>>(even, odd), shuffle<in_turn<kLanes / 2>>(even, odd))));
    }
  }
}

template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_tile(const WordProduct& product, int64_t first_row, int64_t column) {
  const int64_t out_stride = product.out_stride, panel_stride = product.panel_stride;
  float* const out = product.out + first_row * out_stride + column;
  const float* b = product.b + column / kPanelColumns * panel_stride + column % kPanelColumns;
  const float* a[Rows];
  Ints sums[Rows][Vectors];
  STILLRUN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    a[row] = product.a + (first_row + row) * product.a_stride + product.depth;
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[row][v] = product.accumulates ? bits(load(out + row * out_stride + v * kLanes)) : Ints{};
    }
  }
  int64_t k = -product.depth;
  do {
    Words columns[Vectors];
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      columns[v] = load_words(b + v * kLanes / kPanelColumns * panel_stride + v * kLanes % kPanelColumns);
    }
    for_each_register<Rows, Vectors>([&](int row, int v) __attribute__((always_inline)) {
      add_dot<Dot::BFloat16>(sums[row][v], splat_word(a[row] + k), columns[v]);
    });
    b += kPanelColumns;
  } while (++k != 0);
  for_each_register<Rows, Vectors>([&](int row, int v) __attribute__((always_inline)) {
    store(out + row * out_stride + v * kLanes, from_bits(sums[row][v]));
  });
}

template <int Rows, int Vectors = lesser(widest(Rows), 4)>
void multiply_from(const WordProduct& product, int64_t row, int64_t column) {
  for (; product.columns - column >= Vectors * kLanes; column += Vectors * kLanes) {
    multiply_tile<Rows, Vectors>(product, row, column);
  }
  if constexpr (Vectors > 1) {
    multiply_from<Rows, Vectors / 2>(product, row, column);
  }
}

void multiply(const WordProduct& product) {
  for (int64_t row = 0, height = 0; row < product.rows; row += height) {
    height = strip_height(product.rows - row);
    for_each_index<kHasDot<Dot::BFloat16> ? kTileRows : 0>([&]<int kIndex>(Index<kIndex>) {
      if (height == kIndex + 1) {
        multiply_from<kIndex + 1>(product, row, 0);
      }
    });
  }
}

constexpr BFloat16Loops kLoops{round_rows, pair_rows, multiply};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const BFloat16Loops& compiled_loops<BFloat16Loops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
