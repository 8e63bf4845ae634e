#include "ops/kernels/quantized/simd/dots.h"
#include "ops/kernels/quantized/simd/encode.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

/// Calls `body(values, column, count)` for each vector of columns `[begin, end)` of a row, times the factors.
template <class Body>
STILLRUN_INLINE void for_each_vector(const float* row, const float* factors, int64_t begin, int64_t end, Body body) {
  const auto walk = [&](auto smooth) __attribute__((always_inline)) {
    int64_t i = begin;
    _Pragma("GCC unroll 2") for (; end - i >= kLanes; i += kLanes) {
      body(smooth(load(row + i), i), i, kLanes);
    }
    if (i < end) {
      body(smooth(load_partial(row + i, end - i), i), i, end - i);
    }
  };
  if (factors != nullptr) {
    walk([=](Vec x, int64_t i) { return x * load(factors + i); });
  } else {
    walk([](Vec x, int64_t) { return x; });
  }
}

/// Shows `see` each vector before it is rounded. The result is 0 if all values are finite.
template <class See>
STILLRUN_INLINE Vec encode_part(const FloatRows& rows, int64_t row, int64_t begin, int64_t end, QuantParams scale,
                                See see) {
  constexpr int kVectors = 4;
  const Vec factor = splat(1 / scale.scale), zero = splat(static_cast<float>(scale.zero)), top = splat(rows.top);
  const float* const floats = rows.data + row * rows.stride;
  uint8_t* const quantized = rows.quantized + row * rows.out_stride;
  Vec zeros{};
  for (; end - begin >= kVectors * kLanes; begin += kVectors * kLanes) {
    Vec x[kVectors], own{};
    STILLRUN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t i = begin + v * kLanes;
      x[v] = fma(load(floats + i), rows.factors != nullptr ? factor * load(rows.factors + i) : factor, zero);
      own = watch(own, load(floats + i));
      see(x[v]);
    }
    zeros += own;
    store_quantized(quantized + begin, x, top);
  }
  for_each_vector(floats, rows.factors, begin, end, [&](Vec x, int64_t i, int64_t count) {
    zeros = watch(zeros, x);
    see(fma(x, factor, zero));
    store_quantized(quantized + i, fma(x, factor, zero), top, count);
  });
  return zeros;
}

void measure(const FloatRows& rows, float& low, float& high) {
  Bounds bounds{splat(low), splat(high)};
  for (int64_t row = 0; row < rows.count; ++row) {
    for_each_vector(rows.data + row * rows.stride, rows.factors, 0, rows.width,
                    [&](Vec x, int64_t, int64_t) { bounds.add(x); });
  }
  low = bounds.low();
  high = bounds.high();
}

/// By row, so that the sum does not depend on how the rows are shared among tasks.
[[gnu::noinline]] void report_clipping(const FloatRows& rows, QuantParams scale, Clipping& clipping) {
  const Vec top = splat(rows.top);
  for (int64_t row = 0; row < rows.count; ++row) {
    Excess excess;
    encode_part(rows, row, 0, rows.width, scale, [&](Vec x) { excess.add(x, top); });
    if (excess.is_clipping()) {
      excess.report(clipping);
    }
  }
}

bool encode(const FloatRows& given, QuantParams scale, Clipping* clipping) {
  const FloatRows rows = given;  // A store of bytes could be to anything that has an address.
  Vec zeros{};
  Bounds bounds;
  for (int64_t row = 0; row < rows.count; ++row) {
    Bounds own;
    zeros += encode_part(rows, row, 0, rows.width, scale, [&](Vec x) { own.add(x); });
    bounds = {at_most(bounds.lows, own.lows), at_least(bounds.highs, own.highs)};
  }
  if (clipping != nullptr && any(bounds.exceed(splat(rows.top)))) {
    report_clipping(given, scale, *clipping);
  }
  return !any(zeros != zeros);
}

/// All the scales of a row come first, so that their long chains of instructions overlap.
void encode_groups(const FloatRows& given, int64_t group, QuantParams* scales) {
  const FloatRows rows = given;
  for (int64_t row = 0; row < rows.count; ++row) {
    QuantParams* next = scales;
    for (int64_t begin = 0; begin < rows.width; begin += group) {
      Bounds bounds;
      for_each_vector(rows.data + row * rows.stride, rows.factors, begin, lesser(begin + group, rows.width),
                      [&](Vec x, int64_t, int64_t) { bounds.add(x); });
      *next++ = scale_for(bounds.low(), bounds.high(), rows.top);
    }
    for (int64_t begin = 0; begin < rows.width; begin += group, ++scales) {
      if (const Vec zeros = encode_part(rows, row, begin, lesser(begin + group, rows.width), *scales, [](Vec) {});
          any(zeros != zeros)) {
        spoil(*scales);
      }
    }
  }
}

/// An odd row ends with a 0, since its weight of 0 would not cancel a NaN.
void round_to_bfloat16(const FloatRows& rows) {
  for (int64_t row = 0; row < rows.count; ++row) {
    round_row(rows.data + row * rows.stride, rows.width,
              reinterpret_cast<float*>(rows.quantized + row * rows.out_stride), ceil_div(rows.width, 2));
  }
}

constexpr QuantizeLoops kLoops{measure, encode, encode_groups, round_to_bfloat16};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const QuantizeLoops& compiled_loops<QuantizeLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
