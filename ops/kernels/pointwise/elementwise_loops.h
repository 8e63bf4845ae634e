#pragma once

#include "ops/kernels/isa.h"
#include "ops/kernels/pointwise/elementwise_types.h"

namespace stillrun::kernels {

/// An operator's loop takes this many vectors at a time.
constexpr int kGroupVectors = 4;

/// The floats in a group of the widest vectors.
constexpr int kMaxGroup = kGroupVectors * 16;

/// One operator applied to `count` adjacent floats. `out` may be one of the operands.
struct OpCall {
  const float* operands[kMaxArity];
  int64_t steps[kMaxArity];  ///< 1, or 0 for a scalar, which must fill one group of vectors.
  float* out;
  int64_t count;
  int64_t row_length;  ///< For the operators along rows. It divides `count`.
};

using OpLoop = void (*)(const OpCall&);

struct OpEntry {
  const char* name;
  int arity;
  Typing typing;
  bool along_rows;
  OpLoop loop;
};

/// A rectangle of an operand, with strides in elements.
struct Patch {
  int64_t rows, columns;
  int64_t row_stride, column_stride;
};

struct ElementwiseLoops {
  int lanes;
  const OpEntry* ops;
  int op_count;
  OpLoop copy;

  /// By `Element`: converts a patch to adjacent floats, and may write up to a vector past them.
  void (*read[10])(const void* from, const Patch& patch, float* to);
  void (*write[10])(const float* from, const Patch& patch, void* to);  ///< Null for those that cannot be outputs.
};

}  // namespace stillrun::kernels
