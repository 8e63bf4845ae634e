#pragma once

#include "ops/lowering/builder.h"
#include "ops/steps/pointwise.h"

namespace stillrun::ops {

/// Builds one pointwise step.
class Formula {
 public:
  struct Value {
    uint16_t index;
  };

  Formula(Builder& builder, Shape shape) : builder_(builder), shape_(std::move(shape)) {}

  /// Broadcasts the view, and converts it to float32.
  Value load(const TensorView& view);
  Value constant(float value);
  Value apply(const kernels::ElementwiseOp& op, c10::ArrayRef<Value> operands);
  Value apply(std::string_view op, c10::ArrayRef<Value> operands) {
    return apply(kernels::elementwise_op(op), operands);
  }

  /// Emits the step, which ends the formula.
  void store(Value value, const TensorView& destination);
  TensorView store_new(Value value, const TensorSpec& spec);

 private:
  Value append(const kernels::Instruction& instruction);

  Builder& builder_;
  Shape shape_;
  Step step_{Pointwise()};
};

/// `op` of float32 views, in a new temporary laid out as they are.
TensorView apply(Builder& builder, std::string_view op, c10::ArrayRef<TensorView> operands);

}  // namespace stillrun::ops
