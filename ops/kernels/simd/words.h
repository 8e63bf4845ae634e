#pragma once

// Lanes of four bytes that hold narrower numbers.

#include "ops/kernels/simd/vec.h"

namespace stillrun::kernels::STILLRUN_ISA {

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
STILLRUN_INLINE To as(From x) {
  return __builtin_bit_cast(To, x);
}

STILLRUN_INLINE Words load_words(const float* from) {
  return as<Words>(load(from));
}

STILLRUN_INLINE Words splat_word(const float* from) {
  uint32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return word + Words{};
}

STILLRUN_INLINE Vec to_floats(Ints x) {
  return __builtin_convertvector(x, Vec);
}

/// Writes the low byte of each of the first `count` lanes.
STILLRUN_INLINE void store_bytes(uint8_t* to, Ints x, int64_t count) {
#if defined(STILLRUN_NATIVE_AVX512)
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, as<__m512i>(x));
  if (count >= kLanes) {
    _mm_storeu_epi8(to, bytes);
  } else {
    _mm_mask_storeu_epi8(to, static_cast<__mmask16>((1U << count) - 1), bytes);
  }
#else
#if defined(STILLRUN_NATIVE_AVX2)
  const __m256i firsts = _mm256_shuffle_epi8(as<__m256i>(x), _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(firsts), _mm256_extracti128_si256(firsts, 1));
#else
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  const Narrow bytes = __builtin_convertvector(x, Narrow);
#endif
  if (count >= kLanes) {
    __builtin_memcpy(to, &bytes, kLanes);
  } else {
    for (int64_t i = 0; i < count; ++i) {
      to[i] = static_cast<uint8_t>(x[i]);
    }
  }
#endif
}

// Each of these four has the half-precision number in the low 16 bits of a lane. They round to nearest, ties to even.

STILLRUN_INLINE Vec from_bfloat16(Words x) {
  return as<Vec>(x << 16);
}

STILLRUN_INLINE Words to_bfloat16(Vec x) {
  const Words word = as<Words>(x);
  return x != x ? Words{} + 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

/// No step has a denormal operand, which would be slow, or read as 0.
STILLRUN_INLINE Vec from_float16(Words x) {
  constexpr int32_t kBias = (127 - 15) << 23;
  const Ints size = as<Ints>(x & 0x7fff);
  const Ints normal = (size << 13) + (size >= 0x7c00 ? Ints{} + 2 * kBias : Ints{} + kBias);
  return as<Vec>(as<Words>(size < 0x400 ? bits(to_floats(size) * 0x1p-24F) : normal) | (x & 0x8000) << 16);
}

STILLRUN_INLINE Words to_float16(Vec x) {
  const Words size = as<Words>(x) & 0x7fffffff;
  const Vec magnitude = as<Vec>(size);
  // The last bit of 0.5 is worth 2^-24, as that of a denormal half is.
  const Words denormal = as<Words>(magnitude + 0.5F) - as<Words>(splat(0.5F));
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words beyond = x != x ? Words{} + 0x7e00 : Words{} + 0x7c00;
  return (magnitude < 0x1p-14F ? denormal : magnitude < 65520.0F ? normal : beyond) | (as<Words>(x) >> 16 & 0x8000);
}

/// As `load_strided`, for numbers of 16 bits.
STILLRUN_INLINE Words load_halves(const uint16_t* from, int64_t stride, int64_t count) {
#if defined(STILLRUN_NATIVE_AVX512)
  if (stride == 1 && count >= kLanes) {
    return as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_epi16(from)));
  }
#elif defined(STILLRUN_NATIVE_AVX2)
  if (stride == 1 && count >= kLanes) {
    return as<Words>(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
#endif
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  Halves x{};
  if (stride == 1 && count >= kLanes) {
    __builtin_memcpy(&x, from, sizeof x);
  } else {
    for (int64_t i = 0; i < lesser(count, kLanes); ++i) {
      x[i] = from[i * stride];
    }
  }
  return __builtin_convertvector(x, Words);
}

STILLRUN_INLINE void store_halves(uint16_t* to, int64_t stride, Words x, int64_t count) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Halves halves = __builtin_convertvector(x, Halves);
  if (stride == 1 && count >= kLanes) {
    __builtin_memcpy(to, &halves, sizeof halves);
  } else {
    for (int64_t i = 0; i < lesser(count, kLanes); ++i) {
      to[i * stride] = halves[i];
    }
  }
}

}  // namespace stillrun::kernels::STILLRUN_ISA
