#pragma once

#include "ops/kernels/simd/math.h"

namespace stillrun::kernels::STILLRUN_ISA {

/// `sin(x + kQuarters * pi / 2)`. Taking whole quarters from `x` is exact only with FMA, and for a moderate `x`, so the
/// rest goes to the C library.
template <int kQuarters>
STILLRUN_INLINE Vec sine(Vec x) {
  constexpr bool kHasFma = kLanes > 4;
  if (!kHasFma || any(abs(x) > 0x1p18F)) [[unlikely]] {
    for (int i = 0; i < kLanes; ++i) {
      x[i] = kQuarters == 0 ? __builtin_sinf(x[i]) : __builtin_cosf(x[i]);
    }
    return x;
  }
  const Vec rounded = fma(x, splat(0x1.45f306p-1F), splat(rounder(kQuarters))), n = rounded - rounder(kQuarters);
  const Vec r = fma(n, splat(0x1.ee59dap-50F), fma(n, splat(0x1.777a5cp-25F), fma(n, splat(-0x1.921fb6p0F), x)));
  const Vec square = r * r;
  const Vec odd = fma(r * square, polynomial(square, -1.F / 6, 1.F / 120, -1.F / 5040, 1.F / 362880), r);
  const Vec even = polynomial(square, 1, -1.F / 2, 1.F / 24, -1.F / 720, 1.F / 40320, -1.F / 3628800);
  const Words quarters = as<Words>(rounded);
  const Vec result = as<Vec>(as<Words>((quarters & 1) != 0 ? even : odd) ^ (quarters & 2) << 30);
  return kQuarters == 0 ? (x == 0 ? x : result) : result;
}

}  // namespace stillrun::kernels::STILLRUN_ISA
