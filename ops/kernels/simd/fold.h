#pragma once

#include "ops/kernels/simd/vec.h"

namespace stillrun::kernels::STILLRUN_ISA {

struct Sum {
  static constexpr float kNeutral = 0;
  STILLRUN_INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
};

struct Max {
  static constexpr float kNeutral = -kInfinity;
  STILLRUN_INLINE Vec operator()(Vec a, Vec b) const { return maximum(a, b); }
};

struct Min {
  static constexpr float kNeutral = kInfinity;
  STILLRUN_INLINE Vec operator()(Vec a, Vec b) const { return minimum(a, b); }
};

/// Cheaper than `Max`, for callers whom a NaN reaches by another way.
struct MaxOfNumbers {
  static constexpr float kNeutral = -kInfinity;
  STILLRUN_INLINE Vec operator()(Vec a, Vec b) const { return at_least(a, b); }
};

/// The most terms added one after another. Longer sums are halved, so their error grows only with the logarithm.
constexpr int64_t kLongestChain = 32;

template <class Combine, class Term>
STILLRUN_INLINE Vec fold_in_chains(int64_t begin, int64_t end, Term term) {
  const Combine combine;
  const Vec neutral = splat(Combine::kNeutral);
  Vec total = neutral;
  int64_t i = begin;
  if (end - i >= 4 * kLanes) {
    Vec chains[4] = {neutral, neutral, neutral, neutral};
    for (; end - i >= 4 * kLanes; i += 4 * kLanes) {
      STILLRUN_UNROLL
      for (int c = 0; c < 4; ++c) {
        chains[c] = combine(chains[c], term(i + c * kLanes, kLanes));
      }
    }
    total = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  }
  for (; end - i >= kLanes; i += kLanes) {
    total = combine(total, term(i, kLanes));
  }
  return i == end ? total : combine(total, first_lanes(term(i, end - i), end - i, neutral));
}

template <class Combine, class Term>
[[gnu::noinline]] Vec fold_in_halves(int64_t begin, int64_t end, Term term) {
  if (end - begin <= kLongestChain * 4 * kLanes) {
    return fold_in_chains<Combine>(begin, end, term);
  }
  const int64_t middle = begin + round_up((end - begin) / 2, 4 * kLanes);
  return Combine{}(fold_in_halves<Combine>(begin, middle, term), fold_in_halves<Combine>(middle, end, term));
}

/// Combines `length` terms, of which `term(i, count)` gives `count` from `i` on. Every lane gets the result.
template <class Combine, class Term>
STILLRUN_INLINE Vec fold(int64_t length, Term term) {
  const bool is_long = length > kLongestChain * 4 * kLanes;
  return across_lanes(is_long ? fold_in_halves<Combine>(0, length, term) : fold_in_chains<Combine>(0, length, term),
                      Combine{});
}

/// Combines `map(x)` over a row.
template <class Combine, class Map>
STILLRUN_INLINE Vec fold_row(const float* row, int64_t length, Map map) {
  return fold<Combine>(
      length, [=](int64_t i, int64_t count) __attribute__((always_inline)) { return map(load_up_to(row + i, count)); });
}

template <class Combine>
STILLRUN_INLINE Vec fold_row(const float* row, int64_t length) {
  return fold_row<Combine>(row, length, [](Vec x) { return x; });
}

template <class Map>
STILLRUN_INLINE void map_row(const float* from, float* to, int64_t length, Map map) {
  int64_t i = 0;
  for (; length - i >= kLanes; i += kLanes) {
    store(to + i, map(load(from + i)));
  }
  if (i < length) {
    store_partial(to + i, map(load_partial(from + i, length - i)), length - i);
  }
}

}  // namespace stillrun::kernels::STILLRUN_ISA
