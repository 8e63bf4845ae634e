#include "ops/kernels/pointwise/tile_program.h"

#include <algorithm>

namespace stillrun::kernels {
namespace {

using Kind = Instruction::Kind;

std::span<const uint16_t> arguments(const Instruction& instruction) {
  return {instruction.args.data(), instruction.kind == Kind::Apply ? static_cast<size_t>(instruction.op->arity) : 0};
}

struct Value {
  TileProgram::Place place;
  int uses_left = 0;
  int output = -1;  ///< An output that the value is computed straight into.
  bool owns_slot = false;
};

c10::SmallVector<Value, 32> count_uses(const Program& program) {
  c10::SmallVector<Value, 32> values(program.instructions.size());
  for (const Instruction& instruction : program.instructions) {
    for (const uint16_t argument : arguments(instruction)) {
      ++values[argument].uses_left;
    }
  }
  for (size_t output = 0; output < program.results.size(); ++output) {
    if (program.instructions[program.results[output]].kind == Kind::Apply) {
      values[program.results[output]].output = static_cast<int>(output);
    }
  }
  return values;
}

}  // namespace

TileProgram::TileProgram(const Program& program, std::span<const Access> access, int64_t slot_floats,
                         const ElementwiseLoops& loops)
    : lanes_(loops.lanes) {
  for (size_t i = 0; i < access.size(); ++i) {
    if (access[i] == Access::Direct) {
      operands_.push_back({.base = static_cast<uint32_t>(kFirstOperand + i)});
    } else {
      operands_.push_back(reserve(access[i] == Access::Scalar ? kMaxGroup : slot_floats));
      operands_.back().is_scalar = access[i] == Access::Scalar;
    }
  }
  const Place* outputs = operands_.end() - program.results.size();
  constants_.reserve(std::ranges::count(program.instructions, Kind::Constant, &Instruction::kind));
  steps_.reserve(std::ranges::count(program.instructions, Kind::Apply, &Instruction::kind));

  auto values = count_uses(program);
  c10::SmallVector<Place, 16> free_slots;
  for (size_t i = 0; i < values.size(); ++i) {
    const Instruction& instruction = program.instructions[i];
    Value& value = values[i];
    if (instruction.kind != Kind::Apply) {
      value.place =
          instruction.kind == Kind::Load ? operands_[instruction.args[0]] : add_constant(instruction.constant);
      continue;
    }

    // An operand's slot is free before the result needs one, since every operator can work in place.
    c10::SmallVector<Place, kMaxArity> operands;
    for (const uint16_t argument : arguments(instruction)) {
      Value& operand = values[argument];
      operands.push_back(operand.place);
      if (--operand.uses_left == 0 && operand.owns_slot) {
        free_slots.push_back(operand.place);
      }
    }
    value.owns_slot = value.output < 0;
    value.place = !value.owns_slot     ? outputs[value.output]
                  : free_slots.empty() ? reserve(slot_floats)
                                       : free_slots.pop_back_val();

    if (instruction.op->along_rows && operands[0].is_scalar) {
      add_step(loops.copy, {&operands[0], 1}, value.place);
      operands[0] = value.place;
    }
    add_step(loops.ops[instruction.op->index].loop, operands, value.place, instruction.op->along_rows);
  }

  for (size_t output = 0; output < program.results.size(); ++output) {
    const Value& result = values[program.results[output]];
    if (result.output != static_cast<int>(output)) {
      add_step(loops.copy, {&result.place, 1}, outputs[output]);
    }
  }
}

TileProgram::Place TileProgram::reserve(int64_t floats) {
  const Place place{.offset = static_cast<uint32_t>(scratch_floats_)};
  scratch_floats_ += floats;
  return place;
}

TileProgram::Place TileProgram::add_constant(float value) {
  const auto offset = static_cast<uint32_t>(constants_.size() * kMaxGroup);
  constants_.emplace_back().lanes.fill(value);
  return {.base = kConstants, .offset = offset, .is_scalar = true};
}

void TileProgram::add_step(OpLoop loop, std::span<const Place> operands, Place out, bool along_rows) {
  Step step{.loop = loop, .out = out, .may_pad = !along_rows && out.base < kFirstOperand};
  for (size_t i = 0; i < operands.size(); ++i) {
    step.operands[i] = operands[i];
    step.steps[i] = operands[i].is_scalar ? 0 : 1;
    step.may_pad &= operands[i].base < kFirstOperand;
  }
  steps_.push_back(step);
}

}  // namespace stillrun::kernels
