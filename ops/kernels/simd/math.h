#pragma once

#include "ops/kernels/simd/words.h"

// Functions of vectors, free of branches. `fit_polynomials.py` prints the coefficients, and `accuracy_test.cpp` holds
// each function's bound in ULP.
namespace stillrun::kernels::STILLRUN_ISA {

STILLRUN_INLINE Vec keep_if(Ints mask, Vec x) {
#if defined(STILLRUN_NATIVE_AVX512)
  return mask ? x : Vec{};
#else
  return from_bits(mask & bits(x));
#endif
}

STILLRUN_INLINE Vec abs(Vec x) {
  return from_bits(bits(x) & INT32_MAX);
}

/// Sets the sign bit of `x` where `source` has it set.
STILLRUN_INLINE Vec with_sign_of(Vec source, Vec x) {
  return from_bits(bits(x) | (bits(source) & INT32_MIN));
}

STILLRUN_INLINE Vec clamp(Vec x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

STILLRUN_INLINE Vec sqrt(Vec x) {
#if defined(STILLRUN_NATIVE_AVX512)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(STILLRUN_NATIVE_AVX2)
  return _mm256_sqrt_ps(x);
#elif defined(STILLRUN_NATIVE_SSE2)
  return _mm_sqrt_ps(x);
#elif defined(STILLRUN_NATIVE_NEON)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes; ++i) {
    x[i] = __builtin_sqrtf(x[i]);
  }
  return x;
#endif
}

/// To the nearest integer, ties to even. From 2^23 on every float is an integer, so adding that rounds.
STILLRUN_INLINE Vec round(Vec x) {
  return abs(x) < 0x1p23F ? with_sign_of(x, (abs(x) + 0x1p23F) - 0x1p23F) : x;
}

STILLRUN_INLINE Vec floor(Vec x) {
  const Vec nearest = round(x);
  return nearest - keep_if(nearest > x, splat(1));
}

/// Lowest power first.
template <class... Floats>
STILLRUN_INLINE Vec polynomial(Vec x, float first, Floats... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

constexpr float kLog2E = 1.442695041F;
constexpr float kLn2 = 0.6931471806F;

// ln 2 in two parts, the first so short that its product with any exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1F;
constexpr float kLn2Low = 1.428606820e-6F;

/// Adding this rounds a small number to an integer n, and leaves `n + bias` in the low bits of the sum.
constexpr float rounder(int bias) {
  return 0x1.8p23F + static_cast<float>(bias);
}

/// The float whose exponent field is the low bits of `x`.
STILLRUN_INLINE Vec as_exponent(Words x) {
  return as<Vec>(x << 23);
}

/// `x = n * ln 2 + rest`, with `|rest| <= ln 2 / 2`.
struct Reduced {
  Words exponent;  ///< `n + bias` in the low 22 bits.
  Vec rest;
};

STILLRUN_INLINE Reduced reduce_by_ln2(Vec x, int bias) {
  const Vec rounded = fma(x, splat(kLog2E), splat(rounder(bias)));
  const Vec n = rounded - rounder(bias);
  return {as<Words>(rounded), fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x))};
}

/// `factor * exp(rest)` for a power of two, which scales the coefficients exactly.
STILLRUN_INLINE Vec exp_of_rest(Vec rest, float factor) {
  return polynomial(rest, factor, factor * 0.9999997F, factor * 0.49999148F, factor * 0.16667652F, factor * 0.04189815F,
                    factor * 0.00828933F);
}

STILLRUN_INLINE Vec exp(Vec x) {
  // 2^n is applied in two halves, so that the product can be denormal or overflow.
  const auto [exponent, rest] = reduce_by_ln2(clamp(x, -104, 89), 2 * 127);
  const Words half = exponent >> 1;
  return exp_of_rest(rest, 1) * as_exponent(half) * as_exponent(exponent - half);
}

/// The least argument of `exp_of_normal`. Its exponential, 4e-38, vanishes when added to 1.
constexpr float kLeastNormalExponent = -86;

/// `exp` for `kLeastNormalExponent <= x <= 89`. 2^(n - 1) is a float even where 2^n is not.
STILLRUN_INLINE Vec exp_of_normal(Vec x) {
  const auto [exponent, rest] = reduce_by_ln2(x, 126);
  return exp_of_rest(rest, 2) * as_exponent(exponent);
}

/// `exp` for `x <= 0`, with 0 for results so small that they could turn denormal, which is slow on Intel.
STILLRUN_INLINE Vec exp_or_zero(Vec x) {
  return keep_if(~(x < kLeastNormalExponent), exp_of_normal(at_least(x, splat(kLeastNormalExponent))));
}

STILLRUN_INLINE Vec one_plus_exp(Vec x) {
  return 1 + exp_of_normal(clamp(x, kLeastNormalExponent, 89));
}

/// `2^Shift * expm1(x)`, while `2^Shift * exp(x)` is a normal float.
template <int Shift = 0>
STILLRUN_INLINE Vec scaled_expm1(Vec x) {
  const auto [exponent, r] = reduce_by_ln2(x, 127 + Shift);
  const Vec of_rest = fma(r * r, polynomial(r, 0.49999997F, 0.16666546F, 0.041667435F, 0.008366258F, 0.0013870646F), r);
  const Vec power = as_exponent(exponent);
  return fma(power, of_rest, power - from_bits(Ints{} + ((127 + Shift) << 23)));
}

STILLRUN_INLINE Vec expm1(Vec x) {
  // Halving keeps 2^128 in range, but would round a denormal.
  return abs(x) < 0x1p-30F ? x : 2 * scaled_expm1<-1>(clamp(x, -18, 88.9F));
}

STILLRUN_INLINE Vec tanh(Vec x) {
  const Vec bounded = at_most(abs(x), splat(10));
  const Vec e = scaled_expm1(bounded + bounded);
  return with_sign_of(x, e / (e + 2));
}

STILLRUN_INLINE Vec sigmoid(Vec x) {
  return 1 / one_plus_exp(-x);
}

/// For `x = 2^n * m` with `sqrt(1/2) <= m < sqrt(2)`, gives n shifted to the exponent field.
STILLRUN_INLINE Words exponent_near(Vec x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  return (as<Words>(x) - kSqrtHalf) & 0xff800000;
}

STILLRUN_INLINE Vec exponent_value(Words exponent) {
  return __builtin_convertvector(__builtin_bit_cast(Ints, exponent) >> 23, Vec);
}

/// `log1p` for `sqrt(1/2) <= 1 + f <= sqrt(2)`.
STILLRUN_INLINE Vec log1p_near_zero(Vec f) {
  const Vec rest = polynomial(f, -0.4999999F, 0.33333948F, -0.25001782F, 0.19962151F, -0.16570109F, 0.14916925F,
                              -0.1430936F, 0.087394305F);
  return fma(f * f, rest, f);
}

/// `logarithm` where `x` is positive and finite, and what a logarithm of `x` must be elsewhere.
STILLRUN_INLINE Vec with_log_limits(Vec x, Vec logarithm) {
  // The difference is below every logarithm, unless it is infinite or NaN.
  const Vec above_zero = at_least(x - __FLT_MAX__, logarithm);
  return from_bits(bits(x == 0 ? splat(-kInfinity) : above_zero) | (x < 0));
}

/// `n * per_doubling + log(m) * per_e` for `x = 2^n * m`.
STILLRUN_INLINE Vec scaled_log(Vec x, float per_doubling, float per_e) {
  const Ints denormal = x < 0x1p-126F;
  const Vec normal = denormal ? x * 0x1p23F : x;
  const Words exponent = exponent_near(normal);
  const Vec n = exponent_value(exponent) - keep_if(denormal, splat(23));
  const Vec of_mantissa = log1p_near_zero(as<Vec>(as<Words>(normal) - exponent) - 1);
  return with_log_limits(x, fma(n, splat(per_doubling), of_mantissa * per_e));
}

/// `log1p` for finite `x > -1`. With `1 + x = 2^n * (1 + f)`, `f = x * 2^-n + (2^-n - 1)` needs no rounded `1 + x`.
STILLRUN_INLINE Vec log1p_of_finite(Vec x) {
  const Words exponent = exponent_near(x + 1);
  // Four times 2^-n is a normal float even for n = 128.
  const Vec offset = fma(as<Vec>(as<Words>(splat(4)) - exponent), splat(0.25F), splat(-1));
  return fma(exponent_value(exponent), splat(kLn2), log1p_near_zero(as<Vec>(as<Words>(x) - exponent) + offset));
}

STILLRUN_INLINE Vec log1p(Vec x) {
  return with_sign_of(x, with_log_limits(x + 1, log1p_of_finite(x)));
}

/// `erf(t) = -expm1(log(erfc(t)))`, and that logarithm is close to a polynomial all the way from 0 to saturation.
STILLRUN_INLINE Vec erf(Vec x) {
  const Vec t = at_most(abs(x), splat(4));
  const Vec rest = polynomial(t, -0.12837917F, -0.63661957F, -0.102776304F, 0.019147823F, 0.00016950339F,
                              -0.0016756736F, 0.0006373604F, -0.00011885992F, 9.387731e-06F);
  return with_sign_of(x, abs(scaled_expm1(fma(t, rest, -t))));
}

/// The standard normal distribution function. Like `(1 + erf) / 2`, its error is absolute, and its tail ends in 0.
STILLRUN_INLINE Vec normal_cdf(Vec x) {
  constexpr float kEnd = 5.5F;
  const Vec t = at_most(abs(x), splat(kEnd));
  const Vec log2_tail = polynomial(t, -1.0F, -1.1511089F, -0.45916414F, -0.052667093F, 0.00736371F, -0.00040732624F,
                                   -5.7599376e-05F, 8.847955e-06F);
  const Vec rounded = log2_tail + rounder(127);
  const Vec of_rest = polynomial(log2_tail - (rounded - rounder(127)), 1.0F, 0.693147F, 0.24022247F, 0.055507112F,
                                 0.009671294F, 0.0013269407F);
  const Vec tail = keep_if(t < kEnd, of_rest * as_exponent(as<Words>(rounded)));
  return x < 0 ? tail : 1 - tail;
}

}  // namespace stillrun::kernels::STILLRUN_ISA
