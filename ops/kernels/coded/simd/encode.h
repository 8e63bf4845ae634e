#pragma once

#include "ops/kernels/coded/coded_loops.h"
#include "ops/kernels/simd/words.h"

namespace stillrun::kernels::STILLRUN_ISA {

/// Rounds values to codes, which it leaves in the low byte of each lane.
class Encoder {
 public:
  Encoder(float zero, float top) : zero_(splat(kNoFraction + zero)), top_(splat(kNoFraction + top)) {}

  STILLRUN_INLINE Ints operator()(Vec x, Vec factor) const {
    return bits(at_most(at_least(fma(x, factor, zero_), splat(kNoFraction)), top_));
  }

 private:
  static constexpr float kNoFraction = 0x1p23F;

  Vec zero_, top_;
};

/// `zeros` stays 0 for as long as each `x` is finite.
STILLRUN_INLINE Vec watch(Vec zeros, Vec x) {
  return fma(x, Vec{}, zeros);
}

}  // namespace stillrun::kernels::STILLRUN_ISA
