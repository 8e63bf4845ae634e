#include "runtime/exec/interpreter.h"

#include "runtime/exec/versions.h"

namespace stillrun {
namespace {

/// As `_foreach_add_` does to its list. `append` writes only the list itself.
bool writes_items(const ops::Operator& op, size_t input) {
  const c10::AliasInfo* alias =
      op.schema && input < op.schema->arguments().size() ? op.schema->arguments()[input].alias_info() : nullptr;
  return alias && std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite);
}

/// The operator runs without the dispatch key that counts writes and links views, so that is done here.
void call(const Instruction& instruction, Frame& frame) {
  const ops::Operator& op = *instruction.op;
  ops::Stack& stack = frame.stack;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (op.access[i].written && stack[i].isTensor()) {
      note_write(stack[i].toTensor());
    } else if (op.access[i].written && writes_items(op, i)) {
      for_each_tensor(stack[i], note_write);
    }
  }
  op.run(stack);
  TORCH_CHECK(stack.size() >= instruction.outputs.size(), "stillrun: ", op.name.toQualString(), " gave no result");
  for (size_t i = 0; i < instruction.inputs.size(); ++i) {
    if (const c10::IValue& input = frame[instruction.inputs[i]];
        input.isTensor() && op.access[i].aliased && !op.edits_container()) {
      for (const c10::IValue& result : stack) {
        for_each_tensor(result, [&](const at::Tensor& view) { share_version(input.toTensor(), view); });
      }
    }
  }
}

}  // namespace

Position Interpreter::run(Frame& frame, Position position) {
  const Instruction& instruction = code_.instructions[position];
  ops::Stack& stack = frame.stack;
  for (const ValueId id : instruction.inputs) {
    stack.push_back(frame[id]);
  }
  std::vector<Weight::Lease> leases;
  if (!has_run_[position].load(std::memory_order_acquire)) {
    if (instruction.op && instruction.op->packs && has_empty_tensor(stack)) {
      leases = weights_.lease(stack);  // An empty batch is no reason to hold its weights unpacked from now on.
    } else {
      for (const ValueId id : instruction.inputs) {
        weights_.keep(code_.registers[id].constant.value_or(c10::IValue()));
      }
      has_run_[position].store(true, std::memory_order_release);
    }
  }

  Position next = position + 1;
  switch (instruction.kind) {
    case Instruction::Kind::Call:
      call(instruction, frame);
      break;
    case Instruction::Kind::GetAttr:
      stack[0] = stack[0].toObjectRef().getAttr(instruction.attribute);
      break;
    case Instruction::Kind::SetAttr:
      stack[0].toObjectRef().setAttr(instruction.attribute, stack[1]);
      break;
    case Instruction::Kind::Move:
      break;
    case Instruction::Kind::Jump:
      next = instruction.target;
      break;
    case Instruction::Kind::Branch:
      next = stack[0].toBool() ? next : instruction.target;
      break;
    case Instruction::Kind::LoopHead:
      next = stack[2].toBool() && stack[0].toInt() < stack[1].toInt() ? next : instruction.target;
      break;
    case Instruction::Kind::LoopNext:
      frame[instruction.inputs[0]] = stack[0].toInt() + 1;
      next = instruction.target;
      break;
  }
  for (const ValueId id : instruction.inputs) {
    if (!code_.registers[id].constant && !code_.is_live(id, next)) {
      frame[id] = c10::IValue();
    }
  }
  for (size_t i = 0; i < instruction.outputs.size(); ++i) {
    if (code_.registers[instruction.outputs[i]].read) {
      frame.set(instruction.outputs[i], std::move(stack[i]));
    }
  }
  stack.clear();
  return next;
}

}  // namespace stillrun
