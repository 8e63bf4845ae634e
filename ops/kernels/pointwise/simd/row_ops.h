#pragma once

#include "ops/kernels/pointwise/simd/op_loop.h"
#include "ops/kernels/simd/fold.h"
#include "ops/kernels/simd/math.h"

// The elementwise operators whose results depend on a whole row.
namespace stillrun::kernels::STILLRUN_ISA {

template <class Body>
STILLRUN_INLINE void for_each_row(const OpCall& call, Body body) {
  for (int64_t start = 0; start < call.count; start += call.row_length) {
    body(call.operands[0] + start, call.out + start, call.row_length);
  }
}

/// The exponentials of all the rows are one pass, so that short rows fill the vectors too.
inline void softmax(const OpCall& call) {
  for_each_row(call, [](const float* row, float* out, int64_t length) {
    map_row(row, out, length, [top = fold_row<MaxOfNumbers>(row, length)](Vec x) { return x - top; });
  });
  apply_in_place(call.out, call.count, [](Vec x) { return exp_or_zero(x); });
  for_each_row(call, [](const float*, float* out, int64_t length) {
    map_row(out, out, length, [share = 1 / fold_row<Sum>(out, length)](Vec x) { return x * share; });
  });
}

inline void log_softmax(const OpCall& call) {
  for_each_row(call, [](const float* row, float* out, int64_t length) {
    const Vec top = fold_row<MaxOfNumbers>(row, length);
    const Vec total = fold_row<Sum>(row, length, [=](Vec x) { return exp_or_zero(x - top); });
    map_row(row, out, length, [=, log_total = scaled_log(total, kLn2, 1)](Vec x) { return (x - top) - log_total; });
  });
}

/// Divides `map(x)` by the root of its mean square plus `epsilon`.
template <class Map>
STILLRUN_INLINE void normalize_row(const float* row, float* out, int64_t length, float epsilon, Map map) {
  const Vec squares = fold_row<Sum>(row, length, [=](Vec x) { return map(x) * map(x); });
  const Vec factor = splat(1 / __builtin_sqrtf(squares[0] / static_cast<float>(length) + epsilon));
  map_row(row, out, length, [=](Vec x) { return map(x) * factor; });
}

inline void standardize(const OpCall& call) {
  for_each_row(call, [epsilon = *call.operands[1]](const float* row, float* out, int64_t length) {
    // Summing distances from one element keeps the mean exact to its last bit when the spread is small beside it.
    const Vec origin = splat(row[0]);
    const Vec mean =
        origin + fold_row<Sum>(row, length, [=](Vec x) { return x - origin; }) / static_cast<float>(length);
    normalize_row(row, out, length, epsilon, [=](Vec x) { return x - mean; });
  });
}

inline void rms_normalize(const OpCall& call) {
  for_each_row(call, [epsilon = *call.operands[1]](const float* row, float* out, int64_t length) {
    normalize_row(row, out, length, epsilon, [](Vec x) { return x; });
  });
}

}  // namespace stillrun::kernels::STILLRUN_ISA
