#pragma once

#include "ops/kernels/quantized/quantized_loops.h"
#include "ops/kernels/simd/words.h"

namespace stillrun::kernels::STILLRUN_ISA {

/// Rounds each lane to a byte from 0 to `top`, and writes the first `count`.
STILLRUN_INLINE void store_quantized(uint8_t* to, Vec x, Vec top, int64_t count) {
  constexpr float kNoFraction = 0x1p23F;
  store_bytes(to, bits(at_most(at_least(x, Vec{}), top) + kNoFraction), count);
}

/// The same for whole vectors. x86 packs several at once, which also takes what is below 0 to 0.
template <int Vectors>
STILLRUN_INLINE void store_quantized(uint8_t* to, const Vec (&x)[Vectors], Vec top) {
  int v = 0;
#if defined(STILLRUN_NATIVE_AVX512)
  STILLRUN_UNROLL
  for (; Vectors - v >= 4; v += 4) {
    const auto rounded = [&](int i) { return _mm512_maskz_cvtps_epi32(0xffff, at_most(x[v + i], top)); };
    const __m512i bytes =
        _mm512_packus_epi16(_mm512_packs_epi32(rounded(0), rounded(1)), _mm512_packs_epi32(rounded(2), rounded(3)));
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    _mm512_storeu_si512(to + v * kLanes, _mm512_maskz_permutexvar_epi32(0xffff, order, bytes));
  }
#elif defined(STILLRUN_NATIVE_AVX2)
  STILLRUN_UNROLL
  for (; Vectors - v >= 2; v += 2) {
    const auto rounded = [&](int i) { return _mm256_cvtps_epi32(at_most(x[v + i], top)); };
    const __m256i shorts = _mm256_packs_epi32(rounded(0), rounded(1));
    const __m256i bytes = _mm256_packus_epi16(shorts, shorts);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + v * kLanes),
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
  }
#endif
  STILLRUN_UNROLL
  for (; v < Vectors; ++v) {
    store_quantized(to + v * kLanes, x[v], top, kLanes);
  }
}

/// `zeros` stays 0 for as long as each `x` is finite.
STILLRUN_INLINE Vec watch(Vec zeros, Vec x) {
  return fma(x, Vec{}, zeros);
}

/// The least and the greatest of 0 and some values. It passes over NaN.
struct Bounds {
  Vec lows{}, highs{};

  STILLRUN_INLINE void add(Vec x) {
    lows = at_most(lows, x);
    highs = at_least(highs, x);
  }

  float low() const {
    return across_lanes(lows, [](Vec a, Vec b) { return at_most(a, b); })[0];
  }
  float high() const {
    return across_lanes(highs, [](Vec a, Vec b) { return at_least(a, b); })[0];
  }

  /// Rounding the zero may move either end of a range by half a step, so one step beyond the bytes is no clipping.
  STILLRUN_INLINE Ints exceed(Vec top) const { return (lows < -1) | (highs > top + 1); }
};

/// Sums up how far some values lie beyond the bytes from 0 to `top`.
struct Excess {
  Bounds most;
  Vec squares{};

  STILLRUN_INLINE void add(Vec x, Vec top) {
    const Vec beyond = x - at_most(at_least(x, Vec{}), top);
    most.add(beyond);
    squares = fma(beyond, beyond, squares);
  }

  bool is_clipping() const { return any(most.exceed(Vec{})); }

  /// Several tasks may do this to one sample.
  void report(Clipping& clipping) const {
    const auto raise = [](float& known, float value) {
      float seen = 0;
      while (seen < value &&
             !__atomic_compare_exchange(&known, &seen, &value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      }
    };
    constexpr float kMost = 0x1p40F;  // It is more than any sample is allowed.
    const float sum = sum_of_lanes(squares)[0];
    __atomic_fetch_add(&clipping.squares, static_cast<uint64_t>(sum < kMost ? sum : kMost), __ATOMIC_RELAXED);
    raise(clipping.below, -most.low());
    raise(clipping.above, most.high());
  }
};

}  // namespace stillrun::kernels::STILLRUN_ISA
