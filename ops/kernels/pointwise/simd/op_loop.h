#pragma once

#include "ops/kernels/pointwise/elementwise_loops.h"
#include "ops/kernels/simd/vec.h"

namespace stillrun::kernels::STILLRUN_ISA {

template <class Body, class... Operands>
constexpr int arity_of(Vec (Body::*)(Operands...) const) {
  return sizeof...(Operands);
}

/// Applies `Body` to a group of vectors at a time: their long chains of dependent instructions then overlap.
template <class Body, int... Operand>
[[gnu::flatten]] void lanewise_loop(const OpCall& call) {
  constexpr int64_t kGroup = kGroupVectors * kLanes;
  const float* from[] = {call.operands[Operand]...};
  const int64_t advance[] = {call.steps[Operand] * kGroup...};
  float* to = call.out;
  int64_t left = call.count;
  for (; left >= kGroup; left -= kGroup, to += kGroup) {
    Vec results[kGroupVectors];
    STILLRUN_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      results[v] = Body{}(load(from[Operand] + v * kLanes)...);
    }
    STILLRUN_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      store(to + v * kLanes, results[v]);
    }
    ((from[Operand] += advance[Operand]), ...);
  }
  for (int64_t i = 0; i < left; i += kLanes) {
    store_up_to(to + i, Body{}(load_up_to(from[Operand] + i, left - i)...), left - i);
  }
}

/// The loop over a lambda that takes vectors and captures nothing.
template <class Body, int... Operand>
constexpr OpLoop loop_over(Body body) {
  if constexpr (sizeof...(Operand) == arity_of(&Body::operator())) {
    return lanewise_loop<Body, Operand...>;
  } else {
    return loop_over<Body, Operand..., sizeof...(Operand)>(body);
  }
}

template <class Body>
constexpr OpEntry lanewise(const char* name, Typing typing, Body body) {
  return {name, arity_of(&Body::operator()), typing, false, loop_over(body)};
}

constexpr OpEntry along_rows(const char* name, int arity, OpLoop loop) {
  return {name, arity, Typing::Same, true, loop};
}

/// Applies a lambda to adjacent floats in place.
template <class Body>
STILLRUN_INLINE void apply_in_place(float* values, int64_t count, Body) {
  lanewise_loop<Body, 0>({.operands = {values}, .steps = {1}, .out = values, .count = count});
}

}  // namespace stillrun::kernels::STILLRUN_ISA
