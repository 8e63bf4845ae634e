#pragma once

#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {

/// Writes an elementwise program over tensors, which are broadcast to its sizes.
class ProgramBuilder {
 public:
  explicit ProgramBuilder(at::IntArrayRef sizes) { work_.sizes = dims(sizes); }

  uint16_t load(const at::Tensor& tensor) {
    inputs_.push_back(guarded(tensor));
    work_.inputs.push_back(operand(inputs_.back().expand(work_.sizes)));
    return add({.kind = Instruction::Kind::Load, .args = {static_cast<uint16_t>(inputs_.size() - 1)}});
  }

  uint16_t constant(float value) { return add({.constant = value}); }

  uint16_t apply(std::string_view op, std::array<uint16_t, kMaxArity> args) {
    return add({.kind = Instruction::Kind::Apply, .args = args, .op = &elementwise_op(op)});
  }

  /// By default to a new contiguous float tensor.
  void store(uint16_t value, const at::Tensor& to = {}) {
    outputs_.push_back(to.defined() ? to : random(work_.sizes));
    work_.outputs.push_back(operand(outputs_.back()));
    work_.program.results.push_back(value);
  }

  const at::Tensor& input(size_t index) const { return inputs_[index]; }

  Problem problem(std::function<Tensors()> eager, double tolerance = 1e-6) const {
    return {[work = work_](Target target) { return make_kernel(work, target); }, inputs_, outputs_, std::move(eager),
            tolerance};
  }

  /// Gives the first output.
  at::Tensor run(Target target) const {
    Call(make_kernel(work_, target), inputs_, outputs_).run();
    return outputs_[0];
  }

 private:
  static Elementwise::Operand operand(const at::Tensor& tensor) {
    constexpr std::array kTypes{at::kFloat, at::kDouble, at::kLong, at::kInt,
                                at::kShort, at::kChar,   at::kByte, at::kBool};
    return {static_cast<Element>(std::ranges::find(kTypes, tensor.scalar_type()) - kTypes.begin()),
            dims(tensor.strides())};
  }

  uint16_t add(const Instruction& instruction) {
    work_.program.instructions.push_back(instruction);
    return static_cast<uint16_t>(work_.program.instructions.size() - 1);
  }

  Elementwise work_;
  Tensors inputs_, outputs_;
};

/// One operator on tensors of equal sizes.
inline ProgramBuilder single_op(std::string_view op, const Tensors& operands) {
  ProgramBuilder program(operands[0].sizes());
  std::array<uint16_t, kMaxArity> args{};
  for (size_t i = 0; i < operands.size(); ++i) {
    args[i] = operands[i].dim() == 0 ? program.constant(operands[i].item<float>()) : program.load(operands[i]);
  }
  program.store(program.apply(op, args));
  return program;
}

}  // namespace stillrun::kernels::testing
