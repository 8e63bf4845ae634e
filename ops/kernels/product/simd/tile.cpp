#include "ops/kernels/product/tile.h"

#include "ops/kernels/product/simd/finish.h"
#include "ops/kernels/product/simd/lanes.h"
#include "ops/kernels/simd/transpose.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

constexpr int kPanel = kPanelColumns;

/// Loads a vector of B once for all the rows. Left alone, GCC folds the load into each row's FMA.
template <int Rows>
STILLRUN_INLINE Vec load_b(const float* b, int v, int64_t panel_stride) {
  Vec values = load(b + v * kLanes / kPanel * panel_stride + v * kLanes % kPanel);
#if defined(STILLRUN_NATIVE_AVX2)
  if constexpr (Rows > 1) {
    asm("" : "+x"(values));
  }
#endif
  return values;
}

/// Adds one step of the depth. Whichever operand takes fewer registers is the one held in them.
template <int Rows, int Vectors>
STILLRUN_INLINE void step(Vec (&sums)[Rows][Vectors], const float* const (&a)[Rows], int64_t k, const float* b,
                          int64_t panel_stride) {
  Vec columns[Vectors];
  const auto add = [&](int row, int v) __attribute__((always_inline)) {
    if (row == 0) {
      columns[v] = load_b<Rows>(b, v, panel_stride);
    }
    sums[row][v] = fma(splat(a[row][k]), columns[v], sums[row][v]);
  };
  if constexpr (Vectors <= Rows) {
    for_each_register<Rows, Vectors>(add);
  } else {
    for_each_register<Vectors, Rows>([&](int v, int row) __attribute__((always_inline)) { add(row, v); });
  }
}

/// Adds `Steps` steps of the depth, dealt out among the copies of the sums, and moves `b` past them.
template <int Steps, int Copies, int Rows, int Vectors>
STILLRUN_INLINE void steps(Vec (&sums)[Copies][Rows][Vectors], const float* const (&a)[Rows], int64_t k,
                           const float*& b, int64_t b_step, int64_t panel_stride) {
  if constexpr (kPicksLanes) {
    Vec rows[Rows];
    for_each_register<Rows, 1>([&](int row, int) { rows[row] = load(a[row] + k); });
    for_each_index<Steps>([&]<int kLane>(Index<kLane> lane) __attribute__((always_inline)) {
      for_each_register<Vectors, Rows>([&](int v, int row) __attribute__((always_inline)) {
        Vec& sum = sums[kLane % Copies][row][v];
        sum = fma(rows[row], lane, load_b<Rows>(b, v, panel_stride), sum);
      });
      b += b_step;
    });
  } else {
    STILLRUN_UNROLL
    for (int i = 0; i < Steps; ++i) {
      step(sums[i % Copies], a, k + i, b, panel_stride);
      b += b_step;
    }
  }
}

template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_tile(const Strip& strip, int64_t column, uintptr_t& prefetch) {
  // Two FMA units with a latency of 4 need 8 independent sums, so a small tile deals the depth out among copies.
  constexpr int kCopies = Rows * Vectors <= 2 ? 4 : Rows * Vectors <= 6 ? 2 : 1;
  constexpr int kSteps = kPicksLanes ? kLanes : greater(kCopies, 2);
  constexpr int kPrefetches = Rows >= 4 ? ceil_div(Vectors * kLanes * (kPicksLanes ? 2 : 1), kLineFloats) : 0;

  Vec sums[kCopies][Rows][Vectors];
  STILLRUN_UNROLL
  for (int copy = 0; copy < kCopies; ++copy) {
    for_each_register<Rows, Vectors>([&](int row, int v) { sums[copy][row][v] = Vec{}; });
  }
  if (strip.partial != nullptr) {
    for_each_register<Rows, Vectors>([&](int row, int v) {
      sums[0][row][v] = load(strip.partial + row * strip.partial_stride + column + v * kLanes);
    });
  }

  const int64_t b_step = strip.b_step, panel_stride = strip.panel_stride;
  const int64_t panel = static_cast<uint64_t>(column) / kPanel;
  const float* const first_b = strip.b + panel * panel_stride + (column - panel * kPanel);
  const int64_t gap = strip.prefetch_gap;
  uintptr_t ahead = prefetch;
  const int64_t ahead_step = strip.prefetch_step * kSteps;

  for (const Segment *segment = strip.segments, *end = segment + strip.segment_count; segment != end; ++segment) {
    // The index rises to 0 from below, which saves a register and a comparison.
    const int64_t whole = segment->depth & -kSteps;
    const float* a[Rows];
    STILLRUN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      a[row] = strip.a[row] + segment->a_offset + whole;
    }
    const float* b = first_b + segment->b_offset;
    for (int64_t k = -whole; k != 0; k += kSteps) {
      STILLRUN_UNROLL
      for (int line = 0; line < kPrefetches; ++line) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + line * gap), 0, 2);
      }
      ahead += ahead_step;
      steps<kSteps>(sums, a, k, b, b_step, panel_stride);
    }
    for (int64_t k = 0; k < (segment->depth & (kSteps - 1)); ++k) {
      step(sums[0], a, k, b, panel_stride);
      b += b_step;
    }
  }
  prefetch = ahead;

  STILLRUN_UNROLL
  for (int copy = 1; copy < kCopies; ++copy) {
    for_each_register<Rows, Vectors>([&](int row, int v) { sums[0][row][v] += sums[copy][row][v]; });
  }
  finish_and_store(sums[0], {*strip.finish, strip.scale, strip.bias, strip.addend, strip.out}, column,
                   strip.end - column - (Vectors - 1) * kLanes);
}

/// Covers the columns with the widest tiles, and what remains with ever narrower ones.
template <int Rows, int Vectors>
STILLRUN_INLINE void multiply_from(const Strip& strip, int64_t column, uintptr_t& prefetch) {
  for (; strip.end - column > (Vectors - 1) * kLanes; column += Vectors * kLanes) {
    multiply_tile<Rows, Vectors>(strip, column, prefetch);
  }
  if constexpr (Vectors > 1) {
    multiply_from<Rows, Vectors == 4 ? 3 : (Vectors + 1) / 2>(strip, column, prefetch);
  }
}

template <int Rows>
void multiply(const Strip& strip) {
  // The address is only a hint and may leave its object. Null would cost a page walk each time.
  auto prefetch = reinterpret_cast<uintptr_t>(strip.prefetch != nullptr ? strip.prefetch : &strip);
  multiply_from<Rows, widest(Rows)>(strip, strip.begin, prefetch);
}

/// Fills one of the vectors at each step of a panel from the first `columns` columns at `from`.
void pack_vector(const Matrix& b, const float* from, int64_t columns, float* to) {
  const int64_t depth = b.rows, row_stride = b.row_stride, column_stride = b.column_stride;
  if (column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      store(to + k * kPanel, load_up_to(from + k * row_stride, columns));
    }
  } else if (row_stride == 1) {
    for (int64_t k = 0; k < depth; k += kLanes) {
      Vec block[kLanes];
      load_transposed(block, from + k, column_stride, columns, depth - k);
      STILLRUN_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (k + i < depth) {
          store(to + (k + i) * kPanel, block[i]);
        }
      }
    }
  } else {
    for (int64_t k = 0; k < depth; ++k) {
      for (int lane = 0; lane < kLanes; ++lane) {
        to[k * kPanel + lane] = lane < columns ? from[k * row_stride + lane * column_stride] : 0;
      }
    }
  }
}

/// Copies whole panels of a matrix whose rows are contiguous, reading each row once from end to end.
void pack_rows(const Matrix& b, int64_t count, float* panels, int64_t panel_stride) {
  for (int64_t k = 0; k < b.rows; ++k) {
    const float* from = b.data + k * b.row_stride;
    float* to = panels + k * kPanel;
    for (int64_t panel = 0; panel < count; ++panel, from += kPanel, to += panel_stride) {
      STILLRUN_UNROLL
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        store(to + lane, load(from + lane));
      }
    }
  }
}

void pack(const Matrix& b, float* panels, int64_t panel_stride) {
  const int64_t copied = b.column_stride == 1 ? b.columns / kPanel : 0;
  if (copied > 0) {
    pack_rows(b, copied, panels, panel_stride);
  }
  for (int64_t column = copied * kPanel; column < round_up(b.columns, kPanel); column += kLanes) {
    float* to = panels + column / kPanel * panel_stride + column % kPanel;
    if (column < b.columns) {
      pack_vector(b, b.data + column * b.column_stride, b.columns - column, to);
    } else {
      for (int64_t k = 0; k < b.rows; ++k) {
        store(to + k * kPanel, Vec{});
      }
    }
  }
}

constexpr int width(int rows) {
  return greater(widest(rows) * kLanes, kPanel);
}

constexpr TileLoops kLoops{
    .lanes = kLanes,
    .width = {0, width(1), width(2), width(3), width(4), width(5), width(6)},
    .multiply = {nullptr, multiply<1>, multiply<2>, multiply<3>, multiply<4>, multiply<5>, multiply<6>},
    .pack = pack,
};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const TileLoops& compiled_loops<TileLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
