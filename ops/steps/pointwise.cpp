#include "ops/steps/pointwise.h"

#include <algorithm>
#include <bit>
#include <ostream>

namespace stillrun::ops {

using kernels::Element;
using kernels::Instruction;

std::optional<Element> element_of(c10::ScalarType dtype) {
  static constexpr std::pair<c10::ScalarType, Element> kElements[] = {
      {c10::kFloat, Element::Float}, {c10::kDouble, Element::Double}, {c10::kLong, Element::Int64},
      {c10::kInt, Element::Int32},   {c10::kShort, Element::Int16},   {c10::kChar, Element::Int8},
      {c10::kByte, Element::UInt8},  {c10::kBool, Element::Bool},     {c10::kBFloat16, Element::BFloat16},
      {c10::kHalf, Element::Float16}};
  for (const auto& [type, element] : kElements) {
    if (type == dtype) {
      return element;
    }
  }
  return std::nullopt;
}

bool is_same(const Instruction& a, const Instruction& b) {
  return a.kind == b.kind && a.args == b.args && a.op == b.op &&
         std::bit_cast<uint32_t>(a.constant) == std::bit_cast<uint32_t>(b.constant);
}

bool Pointwise::along_rows() const {
  return std::ranges::any_of(program.instructions, [](const auto& i) { return i.op && i.op->along_rows; });
}

bool Pointwise::operands_fit(const Step& step) const {
  size_t values = 0;
  const auto is_defined = [&](size_t value) { return value < values; };
  for (const Instruction& instruction : program.instructions) {
    const std::span operands(instruction.args.data(), instruction.op ? instruction.op->arity : 0);
    if (instruction.kind == Instruction::Kind::Load ? instruction.args[0] >= step.inputs.size()
                                                    : !std::ranges::all_of(operands, is_defined)) {
      return false;
    }
    ++values;
  }
  return !step.outputs.empty() && program.results.size() == step.outputs.size() &&
         std::ranges::all_of(program.results, is_defined) &&
         std::ranges::all_of(step.views(), [&](const TensorView* view) {
           return view->shape == step.outputs[0].shape && element_of(view->dtype);
         });
}

bool Pointwise::may_overwrite(const Step& step, size_t input) const {
  return step.outputs.size() == 1 && step.inputs[input].dtype == step.outputs[0].dtype;
}

void Pointwise::print(std::ostream& out) const {
  int value = 0;
  for (const Instruction& instruction : program.instructions) {
    out << " v" << value++ << '=';
    if (instruction.op) {
      out << instruction.op->name;
      for (int i = 0; i < instruction.op->arity; ++i) {
        out << (i == 0 ? "(v" : ",v") << instruction.args[i];
      }
      out << ')';
    } else if (instruction.kind == Instruction::Kind::Load) {
      out << "in" << instruction.args[0];
    } else {
      out << instruction.constant;
    }
  }
  for (const uint16_t result : program.results) {
    out << " out=v" << result;
  }
}

kernels::KernelPtr Pointwise::lower(const Step& step, Lowering& lowering) const {
  kernels::Elementwise elementwise{.sizes = step.outputs[0].shape.dims(), .program = program};
  for (const TensorView& view : step.inputs) {
    elementwise.inputs.push_back({element_of(view.dtype).value(), view.strides});
  }
  for (const TensorView& view : step.outputs) {
    elementwise.outputs.push_back({element_of(view.dtype).value(), view.strides});
  }
  return make_kernel(elementwise, lowering.target);
}

}  // namespace stillrun::ops
