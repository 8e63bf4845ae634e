#pragma once

#include "ops/kernels/simd/vec.h"

namespace stillrun::kernels::STILLRUN_ISA {

/// Interleaves one half of each group of four lanes of two vectors, `Run` lanes at a time.
template <int Run, int Half>
constexpr int interleaved_lane(int lane) {
  const int place = lane % 4;
  return (place / Run % 2) * kLanes + (lane - place) + 2 * Half + (Run == 1 ? place / 2 : place % 2);
}

/// Of two vectors cut into runs of `Run` lanes, takes the even or the odd runs from each in turn.
template <int Run, int Odd>
constexpr int alternating_lane(int lane) {
  return ((lane & Run) != 0 ? kLanes : 0) + (lane & ~Run) + Odd * Run;
}

template <int Run>
STILLRUN_INLINE void exchange_runs(Vec (&rows)[kLanes]) {
  if constexpr (Run < kLanes) {
    STILLRUN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if ((i & Run) == 0) {
        const Vec a = rows[i], b = rows[i + Run];
        rows[i] = shuffle<alternating_lane<Run, 0>>(a, b);
        rows[i + Run] = shuffle<alternating_lane<Run, 1>>(a, b);
      }
    }
    exchange_runs<2 * Run>(rows);
  }
}

/// Transposes each 4x4 block and then moves whole blocks, since shuffles within 128 bits are the cheap ones.
STILLRUN_INLINE void transpose(Vec (&rows)[kLanes]) {
  STILLRUN_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Vec a = shuffle<interleaved_lane<1, 0>>(rows[i], rows[i + 1]);
    const Vec b = shuffle<interleaved_lane<1, 1>>(rows[i], rows[i + 1]);
    const Vec c = shuffle<interleaved_lane<1, 0>>(rows[i + 2], rows[i + 3]);
    const Vec d = shuffle<interleaved_lane<1, 1>>(rows[i + 2], rows[i + 3]);
    rows[i] = shuffle<interleaved_lane<2, 0>>(a, c);
    rows[i + 1] = shuffle<interleaved_lane<2, 1>>(a, c);
    rows[i + 2] = shuffle<interleaved_lane<2, 0>>(b, d);
    rows[i + 3] = shuffle<interleaved_lane<2, 1>>(b, d);
  }
  exchange_runs<4>(rows);
}

/// Reads a square of vectors as its transpose. What lies beyond `rows` and `columns` of the source counts as 0.
STILLRUN_INLINE void load_transposed(Vec (&block)[kLanes], const float* from, int64_t stride, int64_t rows,
                                     int64_t columns) {
  if (rows >= kLanes && columns >= kLanes) {
    STILLRUN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      block[i] = load(from + i * stride);
    }
  } else {
    STILLRUN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      block[i] = i < rows ? load_up_to(from + i * stride, columns) : Vec{};
    }
  }
  transpose(block);
}

}  // namespace stillrun::kernels::STILLRUN_ISA
