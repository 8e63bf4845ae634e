#pragma once

#include <array>
#include <span>

#include "ops/kernels/kernel.h"
#include "ops/kernels/pointwise/elementwise_types.h"

namespace stillrun::kernels {

/// An entry of the table in `elementwise_ops.h`.
struct ElementwiseOp {
  std::string_view name;  ///< ATen's, without "aten::". The operands are its tensor and scalar arguments, in order.
  int arity;
  Typing typing;
  bool along_rows;  ///< Each result depends on the whole last dimension, as in `softmax`.
  int index;        ///< The place in the table.
};

std::span<const ElementwiseOp> elementwise_ops();

/// Throws if there is no such entry.
const ElementwiseOp& elementwise_op(std::string_view name);

/// Instruction `i` of a program defines value `i`, from earlier values.
struct Instruction {
  enum class Kind : uint8_t { Load, Constant, Apply };

  Kind kind = Kind::Constant;
  std::array<uint16_t, kMaxArity> args{};  ///< Load: the index of an input. Apply: values.
  float constant = 0;
  const ElementwiseOp* op = nullptr;
};

struct Program {
  c10::SmallVector<Instruction, 6> instructions;
  c10::SmallVector<uint16_t, 2> results;  ///< The value that each output receives.
};

/// A program applied at each index of `sizes`, which may have any rank and holds at least one element.
/// An only output may be the very same elements as an input. Nothing else overlaps.
struct Elementwise {
  struct Operand {
    Element element = Element::Float;
    Dims strides;  ///< Any, and 0 where an input is broadcast.
  };

  Dims sizes;
  c10::SmallVector<Operand, 3> inputs;
  c10::SmallVector<Operand, 1> outputs;
  Program program;
};

KernelPtr make_kernel(const Elementwise& work, Target target);

}  // namespace stillrun::kernels
