#pragma once

#include "ops/kernels/product/tile.h"
#include "ops/kernels/simd/vec.h"

namespace stillrun::kernels::STILLRUN_ISA {

/// Applies `finish.activation`, which must not be null, to adjacent floats in place.
inline void activate(const Finish& finish, float* values, int64_t count) {
  Vec constants[kMaxArity - 1][kGroupVectors];
  OpCall call{.operands = {values}, .steps = {1}, .out = values, .count = count, .row_length = count};
  for (int i = 0; i < finish.constant_count; ++i) {
    for (Vec& constant : constants[i]) {
      constant = splat(finish.constants[i]);
    }
    call.operands[i + 1] = reinterpret_cast<const float*>(constants[i]);
  }
  finish.activation(call);
}

/// The most vectors of columns, a power of two, whose sums and operands leave one register for the compiler's moves.
constexpr int widest(int rows) {
  int vectors = 8;
  while (rows * vectors + lesser(rows, vectors) + 1 >= kRegisters) {
    vectors /= 2;
  }
  return vectors;
}

/// Calls `body(row, vector)` for each register of a tile.
template <int Rows, int Vectors, class Body>
STILLRUN_INLINE void for_each_register(Body body) {
  STILLRUN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      body(row, v);
    }
  }
}

/// The operands of an epilogue for some rows of the output. Every pointer is to column 0.
struct Destination {
  const Finish& finish;
  const float* scale;
  const float* bias;
  const float* const* addend;  ///< One for each row, and the first is null if there is none.
  float* const* out;
};

// These take sums that start at `column`, and whose last vector has `last` lanes or more.

template <int Rows, int Vectors>
STILLRUN_INLINE void apply_addend_and_activation(Vec (&sums)[Rows][Vectors], const Finish& finish,
                                                 const float* const* addend, int64_t column, int64_t last) {
  const auto read = [&](int row, int v) __attribute__((always_inline)) {
    return load_up_to(addend[row] + column + v * kLanes, v == Vectors - 1 ? last : kLanes);
  };
  const auto update = [&](auto body) __attribute__((always_inline)) {
    for_each_register<Rows, Vectors>([&](int row, int v)
                                         __attribute__((always_inline)) { sums[row][v] = body(sums[row][v], row, v); });
  };
  if (finish.gates) {
    update([&](Vec sum, int row, int v) __attribute__((always_inline)) { return sum * read(row, v); });
  } else if (addend[0] != nullptr) {
    update([&, beta = splat(finish.beta) ](Vec sum, int row, int v)
               __attribute__((always_inline)) { return fma(read(row, v), beta, sum); });
  }
  if (finish.clamps) {
    update([low = splat(finish.low), high = splat(finish.high)](Vec sum, int, int) {
      return at_most(at_least(sum, low), high);
    });
  } else if (finish.activation != nullptr) {
    Vec spilled[Rows][Vectors];
    for_each_register<Rows, Vectors>([&](int row, int v) { spilled[row][v] = sums[row][v]; });
    activate(finish, reinterpret_cast<float*>(spilled), Rows * Vectors * kLanes);
    update([&](Vec, int row, int v) { return spilled[row][v]; });
  }
}

template <int Rows, int Vectors>
STILLRUN_INLINE void store_floats(Vec (&sums)[Rows][Vectors], float* const* out, int64_t column, int64_t last) {
  if (last >= kLanes) {
    for_each_register<Rows, Vectors>([&](int row, int v) { store(out[row] + column + v * kLanes, sums[row][v]); });
  } else {
    for_each_register<Rows, Vectors>([&](int row, int v) __attribute__((always_inline)) {
      store_up_to(out[row] + column + v * kLanes, sums[row][v], v == Vectors - 1 ? last : kLanes);
    });
  }
}

/// Applies the whole epilogue, and stores them.
template <int Rows, int Vectors>
STILLRUN_INLINE void finish_and_store(Vec (&sums)[Rows][Vectors], const Destination& to, int64_t column, int64_t last) {
  const auto by_column = [&](const float* values, auto combine) __attribute__((always_inline)) {
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec value = load_up_to(values + column + v * kLanes, v == Vectors - 1 ? last : kLanes);
      STILLRUN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        sums[row][v] = combine(sums[row][v], value);
      }
    }
  };
  if (const float alpha = to.finish.alpha; alpha != 1) {
    for_each_register<Rows, Vectors>([&](int row, int v) { sums[row][v] *= splat(alpha); });
  }
  if (to.scale != nullptr) {
    by_column(to.scale, [](Vec sum, Vec scale) { return sum * scale; });
  }
  if (to.bias != nullptr) {
    by_column(to.bias, [](Vec sum, Vec bias) { return sum + bias; });
  }
  apply_addend_and_activation(sums, to.finish, to.addend, column, last);
  store_floats(sums, to.out, column, last);
}

}  // namespace stillrun::kernels::STILLRUN_ISA
