#pragma once

// Each way to add the products of a word of activations and a word of weights to a sum.
//
// The instructions beyond an instruction set are assembly, so they need no build of their own, and GCC 12 does not copy
// their sums from register to register. With STILLRUN_EMULATE_DOTS, which is for tests, every instruction set has them
// all, lane by lane as their manuals define them.

#include "ops/kernels/product/simd/lanes.h"
#include "ops/kernels/quantized/quantized_loops.h"
#include "ops/kernels/simd/words.h"

namespace stillrun::kernels::STILLRUN_ISA {

/// Multiplies signed halves of words, and adds each pair to its sum.
STILLRUN_INLINE Ints add_pairs(Ints sums, Shorts a, Shorts b) {
#if defined(STILLRUN_NATIVE_AVX512)
  return sums + as<Ints>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
#elif defined(STILLRUN_NATIVE_AVX2)
  return sums + as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
#elif defined(STILLRUN_NATIVE_SSE2)
  return sums + as<Ints>(_mm_madd_epi16(as<__m128i>(a), as<__m128i>(b)));
#elif defined(STILLRUN_NATIVE_NEON)
  return vpadalq_s16(sums, a * b);  // The product of two bytes fits.
#else
  const Words products = as<Words>(a * b);
  return sums + (as<Ints>(products << 16) >> 16) + (as<Ints>(products) >> 16);
#endif
}

/// In memory, as AVX2 has no register left for them.
inline constexpr Shorts kOnes = Shorts{} + 1;

template <Dot kDot>
constexpr bool kHasDot =
#if defined(STILLRUN_EMULATE_DOTS)
    true;
#elif defined(STILLRUN_NATIVE_AVX512)
    kDot != Dot::Signed;
#elif defined(STILLRUN_NATIVE_AVX2)
    kDot != Dot::Signed&& kDot != Dot::BFloat16;
#elif defined(STILLRUN_NATIVE_NEON)
    kDot != Dot::SevenBits&& kDot != Dot::Vnni;
#else
    kDot == Dot::Widened;
#endif

/// The lanes of `first` and then those of `second`, in bfloat16. Only for a CPU that multiplies such numbers.
STILLRUN_INLINE Words to_bfloat16_pairs(Vec first, Vec second) {
#if defined(STILLRUN_NATIVE_AVX512) && !defined(STILLRUN_EMULATE_DOTS)
  Words pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
#else
  return to_bfloat16(shuffle<every_other<0>>(first, second)) | to_bfloat16(shuffle<every_other<1>>(first, second))
                                                                   << 16;
#endif
}

/// Writes so many words of pairs, with zeros after the `count` floats.
STILLRUN_INLINE void round_row(const float* row, int64_t count, float* to, int64_t words) {
  int64_t i = 0;
  for (; count - 2 * i >= 2 * kLanes; i += kLanes) {
    store(to + i, as<Vec>(to_bfloat16_pairs(load(row + 2 * i), load(row + 2 * i + kLanes))));
  }
  const auto rest = [&](int64_t first) { return first < count ? load_up_to(row + first, count - first) : Vec{}; };
  for (; i < words; i += kLanes) {
    store_up_to(to + i, as<Vec>(to_bfloat16_pairs(rest(2 * i), rest(2 * i + kLanes))), words - i);
  }
}

/// Quantized activations as `add_dot` wants them.
template <Dot kDot>
STILLRUN_INLINE Words biased(Words inputs) {
  return inputs ^ (bias_of_bytes(kDot) * 0x01010101U);
}

template <Dot kDot>
constexpr bool kDotPicksLanes = kPicksLanes&& kDot != Dot::Widened;

/// Multiplies by one lane of the activations. Taking the sums by reference would keep the whole tile in memory.
template <Dot kDot, int kLane>
STILLRUN_INLINE Ints dot_by_lane(Ints sums, Words inputs, Index<kLane> lane, Words weights);

#if defined(STILLRUN_NATIVE_NEON)
// For the assembler alone, and wide enough for what -mcpu=native may ask of the compiler.
asm(".arch armv8.6-a+sve2");

template <Dot kDot, int kLane>
STILLRUN_INLINE Ints dot_by_lane(Ints sums, Words inputs, Index<kLane> /*lane*/, Words weights) {
  if constexpr (kDot == Dot::Signed) {
    asm("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(weights), "w"(inputs), "i"(kLane));
  } else {
    asm("bfdot %0.4s, %1.8h, %2.2h[%3]" : "+w"(sums) : "w"(weights), "w"(inputs), "i"(kLane));
  }
  return sums;
}
#endif

/// Every lane of the activations is the same. For bfloat16 the sums are the bits of floats.
template <Dot kDot>
STILLRUN_INLINE void add_dot(Ints& sums, Words inputs, Words weights) {
  if constexpr (kDot == Dot::Widened) {
    sums = add_pairs(sums, as<Shorts>(inputs) & 0xff, as<Shorts>(weights << 8 & 0xff00ff00) >> 8);
    sums = add_pairs(sums, as<Shorts>(inputs >> 8) & 0xff, as<Shorts>(weights) >> 8);
  } else if constexpr (kDotPicksLanes<kDot>) {
    sums = dot_by_lane<kDot>(sums, inputs, Index<0>{}, weights);
#if defined(STILLRUN_EMULATE_DOTS)
  } else if constexpr (kDot == Dot::BFloat16) {
    const Vec odd = fma(from_bfloat16(inputs >> 16), from_bfloat16(weights >> 16), from_bits(sums));
    sums = bits(fma(from_bfloat16(inputs), from_bfloat16(weights), odd));
  } else {
    const auto signed_byte = [](Words word, int i) { return as<Ints>(word << (24 - 8 * i)) >> 24; };
    const auto product = [&](int i) {
      return (kDot == Dot::Signed ? signed_byte(inputs, i) : signed_byte(inputs, i) & 0xff) * signed_byte(weights, i);
    };
    for (int i = 0; i < 4; i += 2) {
      const Ints pair = product(i) + product(i + 1);
      sums += kDot != Dot::SevenBits ? pair : pair > 32767 ? Ints{} + 32767 : pair < -32768 ? Ints{} - 32768 : pair;
    }
#elif defined(STILLRUN_NATIVE_AVX512) || defined(STILLRUN_NATIVE_AVX2)
  } else if constexpr (kDot == Dot::SevenBits) {
    Ints pairs;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(pairs)
        : "v"(inputs), "v"(weights), "m"(kOnes));
  } else if constexpr (kDot == Dot::BFloat16) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
  } else if constexpr (kLanes == 16) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
#endif
  }
}

}  // namespace stillrun::kernels::STILLRUN_ISA
