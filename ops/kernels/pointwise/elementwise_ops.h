#pragma once

#include "ops/kernels/pointwise/simd/row_ops.h"
#include "ops/kernels/simd/sine.h"

// The table of elementwise operators, which `simd/elementwise.cpp` compiles for each instruction set. To add an
// operator, add an entry: one that bears the name of an ATen operator takes its tensor and scalar arguments in the
// order of its schema, and must equal eager mode in NaN, infinity and signed zero.
namespace stillrun::kernels::STILLRUN_ISA {

STILLRUN_INLINE Vec truth(Ints mask) {
  return keep_if(mask, splat(1));
}

STILLRUN_INLINE Vec elu(Vec x, Vec alpha, Vec scale, Vec input_scale) {
  return x < 0 ? expm1(x * input_scale) * (alpha * scale) : x * scale;
}

/// `tanh(log1p(e)) = n / (n + 2)` with `n = e * (e + 2)`, which is 1 from `x = 20` on.
STILLRUN_INLINE Vec mish(Vec x) {
  const Vec e = exp(at_most(x, splat(20)));
  const Vec n = e * (e + 2);
  return x * (n / (n + 2));
}

/// `(1 + tanh(u)) / 2 = sigmoid(2 * u)`, with `u = sqrt(2 / pi) * (x + 0.044715 * x^3)`.
STILLRUN_INLINE Vec gelu_tanh(Vec x) {
  constexpr float kFactor = -1.595769122F;
  const Vec divisor = one_plus_exp(x * polynomial(x * x, kFactor, kFactor * 0.044715F));
  return divisor > 0x1p26F ? x * 0 : x / divisor;  // Beyond that, eager's tanh rounds to -1, and its result is 0.
}

/// Starts from the nearer end, so that a weight of 0 or 1 gives that end exactly.
STILLRUN_INLINE Vec lerp(Vec start, Vec end, Vec weight) {
  const Ints near_start = abs(weight) < 0.5F;
  return fma(near_start ? weight : weight - 1, end - start, near_start ? start : end);
}

using enum Typing;

// clang-format off
constexpr OpEntry kOps[] = {
    lanewise("add", Same, [](Vec a, Vec b) { return a + b; }),
    lanewise("sub", Same, [](Vec a, Vec b) { return a - b; }),
    lanewise("mul", Same, [](Vec a, Vec b) { return a * b; }),
    lanewise("div", Float, [](Vec a, Vec b) { return a / b; }),
    lanewise("add_scaled", Same, [](Vec a, Vec b, Vec alpha) { return fma(b, alpha, a); }),
    lanewise("multiply_add", Same, [](Vec a, Vec b, Vec c) { return fma(a, b, c); }),
    lanewise("addcmul", Same, [](Vec x, Vec a, Vec b, Vec value) { return fma(value * a, b, x); }),
    lanewise("addcdiv", Same, [](Vec x, Vec a, Vec b, Vec value) { return x + value * a / b; }),
    lanewise("lerp", Same, [](Vec start, Vec end, Vec weight) { return lerp(start, end, weight); }),
    lanewise("neg", Same, [](Vec x) { return -x; }),
    lanewise("abs", Same, [](Vec x) { return abs(x); }),
    lanewise("sign", Same, [](Vec x) { return truth(x > 0) - truth(x < 0); }),
    lanewise("square", Same, [](Vec x) { return x * x; }),
    lanewise("reciprocal", Float, [](Vec x) { return 1 / x; }),
    lanewise("sqrt", Float, [](Vec x) { return sqrt(x); }),
    lanewise("rsqrt", Float, [](Vec x) { return 1 / sqrt(x); }),

    lanewise("floor", Same, [](Vec x) { return floor(x); }),
    lanewise("ceil", Same, [](Vec x) { return -floor(-x); }),
    lanewise("trunc", Same, [](Vec x) { return with_sign_of(x, floor(abs(x))); }),
    lanewise("round", Same, [](Vec x) { return round(x); }),

    lanewise("exp", Float, [](Vec x) { return exp(x); }),
    lanewise("expm1", Float, [](Vec x) { return expm1(x); }),
    lanewise("log", Float, [](Vec x) { return scaled_log(x, kLn2, 1); }),
    lanewise("log2", Float, [](Vec x) { return scaled_log(x, 1, kLog2E); }),
    lanewise("log1p", Float, [](Vec x) { return log1p(x); }),
    lanewise("tanh", Float, [](Vec x) { return tanh(x); }),
    lanewise("sigmoid", Float, [](Vec x) { return sigmoid(x); }),
    lanewise("erf", Float, [](Vec x) { return erf(x); }),
    lanewise("sin", Float, [](Vec x) { return sine<0>(x); }),
    lanewise("cos", Float, [](Vec x) { return sine<1>(x); }),

    lanewise("relu", Same, [](Vec x) { return at_least(x, Vec{}); }),
    lanewise("relu6", Same, [](Vec x) { return clamp(x, 0, 6); }),
    lanewise("leaky_relu", Same, [](Vec x, Vec slope) { return x > 0 ? x : x * slope; }),
    lanewise("prelu", Same, [](Vec x, Vec slope) { return x > 0 ? x : x * slope; }),
    lanewise("gelu", Same, [](Vec x) { return x * normal_cdf(x); }),
    lanewise("gelu_tanh", Same, [](Vec x) { return gelu_tanh(x); }),
    lanewise("silu", Same, [](Vec x) { return x / one_plus_exp(-x); }),
    lanewise("mish", Same, [](Vec x) { return mish(x); }),
    lanewise("hardswish", Same, [](Vec x) { return x * clamp(x + 3, 0, 6) / 6; }),
    lanewise("hardsigmoid", Same, [](Vec x) { return clamp(x + 3, 0, 6) / 6; }),
    lanewise("log_sigmoid", Same, [](Vec x) { return at_most(x, Vec{}) - log1p_of_finite(exp(-abs(x))); }),
    lanewise("elu", Same, [](Vec x, Vec alpha, Vec scale, Vec input_scale) {
      return elu(x, alpha, scale, input_scale);
    }),
    lanewise("selu", Same, [](Vec x) { return elu(x, splat(1.673263242F), splat(1.050700987F), splat(1)); }),
    lanewise("celu", Same, [](Vec x, Vec alpha) { return elu(x, alpha, splat(1), 1 / alpha); }),
    lanewise("softplus", Same, [](Vec x, Vec beta, Vec threshold) {
      return x * beta > threshold ? x : log1p(exp(x * beta)) / beta;
    }),
    lanewise("threshold", Same, [](Vec x, Vec threshold, Vec value) { return x <= threshold ? value : x; }),
    lanewise("hardshrink", Same, [](Vec x, Vec lambda) { return abs(x) <= lambda ? Vec{} : x; }),

    lanewise("maximum", Same, [](Vec a, Vec b) { return maximum(b, a); }),  // Of two zeros, eager gives the first.
    lanewise("minimum", Same, [](Vec a, Vec b) { return minimum(b, a); }),
    lanewise("clamp_min", Same, [](Vec x, Vec low) { return maximum(low, x); }),
    lanewise("clamp_max", Same, [](Vec x, Vec high) { return minimum(high, x); }),
    lanewise("clamp", Same, [](Vec x, Vec low, Vec high) { return minimum(high, maximum(low, x)); }),
    lanewise("hardtanh", Same, [](Vec x, Vec low, Vec high) { return minimum(high, maximum(low, x)); }),
    lanewise("nan_to_num", Same, [](Vec x, Vec nan, Vec high, Vec low) {
      return abs(x) == kInfinity ? (bits(x) < 0 ? low : high) : (x != x ? nan : x);
    }),
    lanewise("where", Same, [](Vec condition, Vec a, Vec b) { return condition != 0 ? a : b; }),
    lanewise("masked_fill", Same, [](Vec x, Vec mask, Vec value) { return mask != 0 ? value : x; }),

    lanewise("eq", Compare, [](Vec a, Vec b) { return truth(a == b); }),
    lanewise("ne", Compare, [](Vec a, Vec b) { return truth(a != b); }),
    lanewise("lt", Compare, [](Vec a, Vec b) { return truth(a < b); }),
    lanewise("le", Compare, [](Vec a, Vec b) { return truth(a <= b); }),
    lanewise("gt", Compare, [](Vec a, Vec b) { return truth(a > b); }),
    lanewise("ge", Compare, [](Vec a, Vec b) { return truth(a >= b); }),
    lanewise("isnan", Compare, [](Vec x) { return truth(x != x); }),
    lanewise("isinf", Compare, [](Vec x) { return truth(abs(x) == kInfinity); }),

    lanewise("logical_and", Logical, [](Vec a, Vec b) { return truth((a != 0) & (b != 0)); }),
    lanewise("logical_or", Logical, [](Vec a, Vec b) { return truth((a != 0) | (b != 0)); }),
    lanewise("logical_xor", Logical, [](Vec a, Vec b) { return truth((a != 0) ^ (b != 0)); }),
    lanewise("logical_not", Logical, [](Vec x) { return truth(x == 0); }),

    along_rows("softmax", 1, softmax),
    along_rows("log_softmax", 1, log_softmax),
    along_rows("standardize", 2, standardize),
    along_rows("rms_normalize", 2, rms_normalize),
};
// clang-format on

}  // namespace stillrun::kernels::STILLRUN_ISA
