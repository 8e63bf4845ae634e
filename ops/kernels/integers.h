#pragma once

#include <cstdint>

// These have internal linkage, so the sources in `simd/` may use them: see `simd/vec.h`.
namespace stillrun::kernels {

static constexpr int64_t ceil_div(int64_t n, int64_t unit) {
  return (n + unit - 1) / unit;
}

static constexpr int64_t round_up(int64_t n, int64_t unit) {
  return ceil_div(n, unit) * unit;
}

static constexpr int64_t lesser(int64_t a, int64_t b) {
  return a < b ? a : b;
}

static constexpr int64_t greater(int64_t a, int64_t b) {
  return a > b ? a : b;
}

/// The size of each piece when `n` is cut evenly into the fewest multiples of `unit` that stay within about `most`.
static constexpr int64_t even_piece(int64_t n, int64_t most, int64_t unit = 1) {
  return round_up(n <= most ? n : ceil_div(n, ceil_div(n, greater(most, unit))), unit);
}

/// The floats in a cache line, to which scratch and packed weights are aligned.
constexpr int64_t kLineFloats = 16;

}  // namespace stillrun::kernels
