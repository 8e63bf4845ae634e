#include "ops/lowering/formula.h"

#include "ops/tensor/layout.h"

namespace stillrun::ops {

using kernels::Instruction;

Formula::Value Formula::append(const Instruction& instruction) {
  auto& instructions = step_.as<Pointwise>()->program.instructions;
  instructions.push_back(instruction);
  return {static_cast<uint16_t>(instructions.size() - 1)};
}

Formula::Value Formula::load(const TensorView& view) {
  require(element_of(view.dtype).has_value(), "a tensor has a dtype that the pointwise kernels cannot read");
  step_.inputs.push_back(view.expand(shape_));
  if (const auto known = view.numel() == 1 ? builder_.trace.constant(view) : std::nullopt) {
    step_.inputs.pop_back();
    const c10::Scalar number = known->item();
    return constant(view.dtype == c10::kLong ? static_cast<float>(number.toLong())
                                             : static_cast<float>(number.toDouble()));
  }
  return append({Instruction::Kind::Load, {static_cast<uint16_t>(step_.inputs.size() - 1)}});
}

Formula::Value Formula::constant(float value) {
  return append({.kind = Instruction::Kind::Constant, .constant = value});
}

Formula::Value Formula::apply(const kernels::ElementwiseOp& op, c10::ArrayRef<Value> operands) {
  require(std::ssize(operands) == op.arity, kOtherOverload);
  Instruction instruction{.kind = Instruction::Kind::Apply, .op = &op};
  std::ranges::transform(operands, instruction.args.begin(), &Value::index);
  return append(instruction);
}

void Formula::store(Value value, const TensorView& destination) {
  require(shape_.numel() > 0, kEmpty);
  step_.as<Pointwise>()->program.results = {value.index};
  step_.outputs = {destination};
  builder_.emit(std::move(step_));
}

TensorView Formula::store_new(Value value, const TensorSpec& spec) {
  TensorView destination = builder_.trace.allocate(spec);
  store(value, destination);
  return destination;
}

TensorView apply(Builder& builder, std::string_view op, c10::ArrayRef<TensorView> operands) {
  Shape shape;
  c10::SmallVector<TensorSpec, 4> specs;
  for (const TensorView& operand : operands) {
    shape = require_value(broadcast(shape, operand.shape), kInvalid);
    specs.push_back(operand);
  }
  Formula formula(builder, shape);
  c10::SmallVector<Formula::Value, 4> values;
  for (const TensorView& operand : operands) {
    values.push_back(formula.load(operand));
  }
  return formula.store_new(formula.apply(op, values), pointwise_spec(c10::kFloat, shape, specs));
}

}  // namespace stillrun::ops
