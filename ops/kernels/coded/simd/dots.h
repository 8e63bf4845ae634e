#pragma once

// Each way to add the products of a word of codes and a word of weights to a sum.
//
// The instructions beyond an instruction set are assembly, so they need no build of their own, and GCC 12 does not copy
// their sums from register to register. With STILLRUN_EMULATE_DOTS, which is for tests, every instruction set has them
// all, lane by lane as Intel's manual defines them.

#include "ops/kernels/coded/coded_loops.h"
#include "ops/kernels/simd/words.h"

namespace stillrun::kernels::STILLRUN_ISA {

/// Multiplies signed halves of words, and adds each pair.
STILLRUN_INLINE Ints multiply_pairs(Shorts a, Shorts b) {
#if defined(STILLRUN_NATIVE_AVX512)
  return as<Ints>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
#elif defined(STILLRUN_NATIVE_AVX2)
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
#elif defined(STILLRUN_NATIVE_SSE2)
  return as<Ints>(_mm_madd_epi16(as<__m128i>(a), as<__m128i>(b)));
#else
  const Words products = as<Words>(a * b);  // That of two bytes fits.
  return (as<Ints>(products << 16) >> 16) + (as<Ints>(products) >> 16);
#endif
}

/// In memory, as AVX2 has no register left for them.
inline constexpr Shorts kOnes = Shorts{} + 1;

template <Dot kDot>
constexpr bool kHasDot =
#if defined(STILLRUN_EMULATE_DOTS) || defined(STILLRUN_NATIVE_AVX512)
    true;
#elif defined(STILLRUN_NATIVE_AVX2)
    kDot != Dot::BFloat16;
#else
    kDot == Dot::Widened;
#endif

/// For bfloat16 the sums are the bits of floats.
template <Dot kDot>
STILLRUN_INLINE void add_dot(Ints& sums, Words codes, Words weights) {
  if constexpr (kDot == Dot::Widened) {
    sums += multiply_pairs(as<Shorts>(codes & 0x00ff00ff), as<Shorts>(weights << 8 & 0xff00ff00) >> 8) +
            multiply_pairs(as<Shorts>(codes >> 8 & 0x00ff00ff), as<Shorts>(weights) >> 8);
#if defined(STILLRUN_EMULATE_DOTS)
  } else if constexpr (kDot == Dot::BFloat16) {
    const Vec odd = fma(from_bfloat16(codes >> 16), from_bfloat16(weights >> 16), from_bits(sums));
    sums = bits(fma(from_bfloat16(codes), from_bfloat16(weights), odd));
  } else {
    const auto product = [&](int i) {
      return as<Ints>(codes >> 8 * i & 0xff) * (as<Ints>(weights << (24 - 8 * i)) >> 24);
    };
    for (int i = 0; i < 4; i += 2) {
      const Ints pair = product(i) + product(i + 1);
      sums += kDot == Dot::Vnni ? pair : pair > 32767 ? Ints{} + 32767 : pair < -32768 ? Ints{} - 32768 : pair;
    }
#elif defined(STILLRUN_NATIVE_AVX512) || defined(STILLRUN_NATIVE_AVX2)
  } else if constexpr (kDot == Dot::SevenBits) {
    Ints pairs;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(pairs)
        : "v"(codes), "v"(weights), "m"(kOnes));
  } else if constexpr (kDot == Dot::BFloat16) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
  } else if constexpr (kLanes == 16) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(weights));
#endif
  }
}

}  // namespace stillrun::kernels::STILLRUN_ISA
