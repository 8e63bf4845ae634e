#include "runtime/exec/executor.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "runtime/exec/recorder.h"
#include "runtime/exec/stopwatch.h"
#include "runtime/plan/planner.h"

namespace stillrun {

Frame::Binding& Executor::find_plan(Frame& frame, Position start, uint64_t& hits) {
  const int threads = at::get_num_threads();
  const auto fits = [&](const Plan& plan) { return frame.fits(plan, threads); };
  Frame::Binding& binding = frame.binding(start);
  if (!binding.plan || !fits(*binding.plan)) {
    binding.bound = false;
    binding.plan = plans_.find(start, fits);
  }
  if (binding.plan) {
    ++hits;
    return binding;
  }
  binding.plan = make_plan(code_, start, frame.registers(), threads, options_, *weights_);
  TORCH_INTERNAL_ASSERT(fits(*binding.plan));
  plans_.add(start, binding.plan);
  return binding;
}

Position Executor::interpret(Frame& frame, Position position) const {
  const Instruction& instruction = code_.instructions[position];
  ops::Stack& stack = frame.stack;
  for (const ValueId id : instruction.inputs) {
    stack.push_back(frame[id]);
  }
  Position next = position + 1;
  switch (instruction.kind) {
    case Instruction::Kind::Call:
      for (size_t i = 0; i < stack.size(); ++i) {
        if (instruction.op->access[i].written && stack[i].isTensor()) {
          note_write(stack[i].toTensor());
        }
      }
      instruction.op->run(stack);
      break;
    case Instruction::Kind::GetAttr:
      stack[0] = stack[0].toObjectRef().getAttr(instruction.attribute);
      break;
    case Instruction::Kind::SetAttr:
      stack[0].toObjectRef().setAttr(instruction.attribute, stack[1]);
      break;
    case Instruction::Kind::LoopHead:
      next = stack[2].toBool() && stack[0].toInt() < stack[1].toInt() ? next : instruction.target;
      break;
    case Instruction::Kind::LoopNext:
      frame[instruction.inputs[0]] = stack[0].toInt() + 1;
      next = instruction.target;
      break;
    default:
      TORCH_INTERNAL_ASSERT(false, "a plan never stops at a move or a branch");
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

c10::IValue Executor::run(std::span<c10::IValue> arguments, Recorder* recorder) {
  std::unique_ptr<Frame> frame = frames_.take();
  uint64_t hits = 0;
  const auto give_back =
      c10::make_scope_exit([&] { frames_.put_back(std::move(frame), recorder ? 0 : 1, recorder ? 0 : hits); });
  for (size_t i = 0; i < arguments.size(); ++i) {
    frame->set(code_.parameters[i], std::move(arguments[i]));
  }
  for (Position position = 0; position < code_.end();) {
    Frame::Binding& binding = find_plan(*frame, position, hits);
    frame->run(binding, recorder ? recorder->steps_of(binding.plan) : std::span<Report::Step>());
    position = binding.plan->end;
    if (position < code_.end()) {
      const Stopwatch stopwatch(recorder ? recorder->fallback_of(*binding.plan, frame->registers()) : nullptr);
      position = interpret(*frame, position);
    }
  }
  return (*frame)[code_.result];
}

void Executor::add_to(Stats& stats) const {
  frames_.add_to(stats);
  plans_.add_to(stats);
}

void Executor::trim() {
  frames_.clear();
  plans_.clear();
}

}  // namespace stillrun
