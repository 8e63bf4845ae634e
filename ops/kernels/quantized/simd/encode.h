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

}  // namespace stillrun::kernels::STILLRUN_ISA
