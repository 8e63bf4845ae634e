#pragma once

// NEON multiplies by any one lane of a register, so a load from a row of A serves four steps of the depth. Its tile
// then holds 24 sums, a vector for each of 6 rows, and one of B. x86 broadcasts each step from memory instead.

#include "ops/kernels/simd/vec.h"

namespace stillrun::kernels::STILLRUN_ISA {

#if defined(STILLRUN_NATIVE_NEON)
constexpr bool kPicksLanes = true;
#else
constexpr bool kPicksLanes = false;
#endif

/// A lane is part of the instruction, so its index is passed as a type.
template <int kIndex>
struct Index {};

template <int kCount, int kIndex = 0, class Body>
STILLRUN_INLINE void for_each_index(Body body) {
  if constexpr (kIndex < kCount) {
    body(Index<kIndex>{});
    for_each_index<kCount, kIndex + 1>(body);
  }
}

/// `a[kIndex] * b + sums`. From an intrinsic, GCC 12 would first spread the lane over a register of its own.
template <int kIndex>
STILLRUN_INLINE Vec fma(Vec a, Index<kIndex> /*lane*/, Vec b, Vec sums) {
#if defined(STILLRUN_NATIVE_NEON)
  asm("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sums) : "w"(b), "w"(a), "i"(kIndex));
  return sums;
#else
  return fma(splat(a[kIndex]), b, sums);
#endif
}

}  // namespace stillrun::kernels::STILLRUN_ISA
