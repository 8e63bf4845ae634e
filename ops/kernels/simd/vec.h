#pragma once

// The vector type of the sources in each `simd/`, which are compiled once per instruction set.
//
// The linker keeps one copy of an inline function, and might keep the one with AVX-512 instructions. So all code here
// stands in `namespace stillrun::kernels::STILLRUN_ISA`, works on plain structs, and calls no inline function or
// template from outside that namespace, not even `std::min`. A test checks the symbols.

#include <cstdint>

#include "ops/kernels/integers.h"
#include "ops/kernels/isa.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define STILLRUN_INLINE [[gnu::always_inline]] inline

/// Unrolls the next loop fully, which lets an array of vectors live in registers.
#define STILLRUN_UNROLL _Pragma("GCC unroll 32")

#if defined(__AVX512F__) && STILLRUN_LANES == 16
#define STILLRUN_NATIVE_AVX512
#elif defined(__AVX2__) && STILLRUN_LANES == 8
#define STILLRUN_NATIVE_AVX2
#elif defined(__SSE2__) && STILLRUN_LANES == 4
#define STILLRUN_NATIVE_SSE2
#elif defined(__aarch64__)
#define STILLRUN_NATIVE_NEON
#endif

namespace stillrun::kernels {

constexpr Isa kIsa = Isa::STILLRUN_ISA;

namespace STILLRUN_ISA {

constexpr int kLanes = STILLRUN_LANES;
#if defined(STILLRUN_NATIVE_NEON) || STILLRUN_LANES == 16
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));

/// Also the result of a comparison, -1 or 0 in each lane, which selects in `mask ? a : b`.
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

STILLRUN_INLINE Ints bits(Vec x) {
  return __builtin_bit_cast(Ints, x);
}

STILLRUN_INLINE Vec from_bits(Ints x) {
  return __builtin_bit_cast(Vec, x);
}

STILLRUN_INLINE Vec splat(float x) {
  return x - Vec{};  // Adding would lose the sign of -0.
}

/// 0, 1, 2 and so on.
STILLRUN_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints numbers;
  __builtin_memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4)));

STILLRUN_INLINE Vec load(const float* from) {
  return *reinterpret_cast<const UnalignedVec*>(from);
}

STILLRUN_INLINE void store(float* to, Vec x) {
  *reinterpret_cast<UnalignedVec*>(to) = x;
}

/// Reads only the first `count` lanes, where `0 <= count < kLanes`. The others are 0.
STILLRUN_INLINE Vec load_partial(const float* from, int64_t count) {
#if defined(STILLRUN_NATIVE_AVX512)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
#elif defined(STILLRUN_NATIVE_AVX2)
  return _mm256_maskload_ps(from, __builtin_bit_cast(__m256i, lane_numbers() < static_cast<int32_t>(count)));
#else
  Vec x{};
  STILLRUN_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    x[i] = i < count ? from[i] : 0;
  }
  return x;
#endif
}

/// Writes only the first `count` lanes, where `0 <= count < kLanes`.
STILLRUN_INLINE void store_partial(float* to, Vec x, int64_t count) {
#if defined(STILLRUN_NATIVE_AVX512)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), x);
#elif defined(STILLRUN_NATIVE_AVX2)
  // AVX2's masked store takes some 40 micro-operations on AMD.
  __m128 rest = _mm256_castps256_ps128(x);
  if (count & 4) {
    _mm_storeu_ps(to, rest);
    rest = _mm256_extractf128_ps(x, 1);
    to += 4;
  }
  if (count & 2) {
    _mm_storeu_si64(to, _mm_castps_si128(rest));
    rest = _mm_movehl_ps(rest, rest);
    to += 2;
  }
  if (count & 1) {
    _mm_store_ss(to, rest);
  }
#else
  STILLRUN_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) {
      to[i] = x[i];
    }
  }
#endif
}

/// A whole vector, or what there is of it when only `count` floats remain.
STILLRUN_INLINE Vec load_up_to(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : load_partial(from, count);
}

STILLRUN_INLINE void store_up_to(float* to, Vec x, int64_t count) {
  if (count >= kLanes) {
    store(to, x);
  } else {
    store_partial(to, x, count);
  }
}

/// As `load_up_to`, for floats that lie `stride` apart.
STILLRUN_INLINE Vec load_strided(const float* from, int64_t stride, int64_t count) {
  if (stride == 1) {
    return load_up_to(from, count);
  }
  if (stride == 0 && count >= kLanes) {
    return splat(*from);
  }
  float lanes[kLanes] = {};
  for (int64_t i = 0; i < lesser(count, kLanes); ++i) {
    lanes[i] = from[i * stride];
  }
  return load(lanes);
}

/// As `load_strided`, for bytes.
STILLRUN_INLINE Ints load_bytes(const uint8_t* from, int64_t stride, int64_t count) {
#if defined(STILLRUN_NATIVE_AVX512)
  if (stride == 1 && count >= kLanes) {
    return __builtin_bit_cast(Ints, _mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_epi8(from)));
  }
  if (stride == 1) {
    const auto lanes = static_cast<__mmask16>((1U << lesser(count, kLanes)) - 1);
    return __builtin_bit_cast(Ints, _mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8(lanes, from)));
  }
#elif defined(STILLRUN_NATIVE_AVX2)
  if (stride == 1 && count >= kLanes) {
    return __builtin_bit_cast(Ints, _mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }
#endif
  if (stride == 0) {
    return (lane_numbers() < static_cast<int32_t>(lesser(count, kLanes))) & *from;
  }
  Ints x{};
  for (int64_t i = 0; i < lesser(count, kLanes); ++i) {
    x[i] = from[i * stride];
  }
  return x;
}

/// Whether a comparison holds in some lane.
STILLRUN_INLINE bool any(Ints mask) {
#if defined(STILLRUN_NATIVE_AVX512)
  return _mm512_movepi32_mask(__builtin_bit_cast(__m512i, mask)) != 0;
#elif defined(STILLRUN_NATIVE_AVX2)
  return _mm256_movemask_ps(from_bits(mask)) != 0;
#else
  int32_t all = 0;
  for (int i = 0; i < kLanes; ++i) {
    all |= mask[i];
  }
  return all != 0;
#endif
}

/// The first `count` lanes of `x`, then those of `rest`.
STILLRUN_INLINE Vec first_lanes(Vec x, int64_t count, Vec rest) {
  return lane_numbers() < static_cast<int32_t>(count) ? x : rest;
}

/// `a * b + c`, rounded once where the processor can. The compiler is told to fuse nothing else.
STILLRUN_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(STILLRUN_NATIVE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(STILLRUN_NATIVE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(STILLRUN_NATIVE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

/// Gives `x` if the two are equal or either is NaN, as x86's one instruction does. So does `at_most`.
STILLRUN_INLINE Vec at_least(Vec x, Vec low) {
#if defined(STILLRUN_NATIVE_AVX512)
  return _mm512_maskz_max_ps(0xffff, low, x);
#elif defined(STILLRUN_NATIVE_AVX2)
  return _mm256_max_ps(low, x);
#elif defined(STILLRUN_NATIVE_SSE2)
  return _mm_max_ps(low, x);
#else
  return low > x ? low : x;
#endif
}

STILLRUN_INLINE Vec at_most(Vec x, Vec high) {
#if defined(STILLRUN_NATIVE_AVX512)
  return _mm512_maskz_min_ps(0xffff, high, x);
#elif defined(STILLRUN_NATIVE_AVX2)
  return _mm256_min_ps(high, x);
#elif defined(STILLRUN_NATIVE_SSE2)
  return _mm_min_ps(high, x);
#else
  return high < x ? high : x;
#endif
}

/// NaN in either operand wins, here and in `minimum`.
STILLRUN_INLINE Vec maximum(Vec a, Vec b) {
  return from_bits(bits(at_least(b, a)) | (a != a));
}

STILLRUN_INLINE Vec minimum(Vec a, Vec b) {
  return from_bits(bits(at_most(b, a)) | (a != a));
}

/// Lane `i` of the result is lane `Pick(i)` of `a` followed by `b`.
template <auto Pick, int... Lanes>
STILLRUN_INLINE Vec shuffle(Vec a, Vec b) {
  if constexpr (sizeof...(Lanes) == kLanes) {
    return __builtin_shufflevector(a, b, Pick(Lanes)...);
  } else {
    return shuffle<Pick, Lanes..., sizeof...(Lanes)>(a, b);
  }
}

template <int First>
constexpr int every_other(int lane) {
  return First + 2 * lane;
}

template <int Distance>
constexpr int partner_lane(int lane) {
  return lane ^ Distance;
}

/// Combines all the lanes in a tree. Every lane gets the result.
template <int Distance = kLanes / 2, class Combine>
STILLRUN_INLINE Vec across_lanes(Vec x, Combine combine) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    return across_lanes<Distance / 2>(combine(x, shuffle<partner_lane<Distance>>(x, x)), combine);
  }
}

STILLRUN_INLINE Vec sum_of_lanes(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return a + b; });
}

}  // namespace STILLRUN_ISA
}  // namespace stillrun::kernels
