#include "runtime/exec/executor.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <malloc.h>

#include "runtime/exec/recorder.h"
#include "runtime/exec/stopwatch.h"
#include "runtime/plan/planner.h"
#include "runtime/program/unwinding.h"
#include "runtime/support/modes.h"

namespace stillrun {
namespace {

/// A loop over tensors of many shapes needs a plan for each. When a segment has wasted so many in one call, the
/// interpreter takes its other trips. Later calls go on adding plans, so shapes that recur end up planned.
constexpr int kMaxWastedPlans = 32;

/// Making a plan takes some tens of microseconds, which is more than the interpreter needs for so little work.
bool is_slight(const Plan& plan) {
  return plan.nodes.size() <= 8 && plan.elements <= 1 << 16;
}

}  // namespace

void Executor::find_plan(Call& call, Position start, Frame::Binding& binding) {
  const int threads = at::get_num_threads();
  const auto fits = [&](const Plan& plan) { return call.frame.fits(plan, threads); };
  if (!binding.plan || !fits(*binding.plan)) {
    binding.bound = false;
    binding.plan = plans_.find(start, fits);
  }
  if (binding.plan) {
    ++call.plan_hits;
    return;
  }
  binding.plan = make_plan(code_, start, call.frame.registers(), threads, options_, *weights_);
  TORCH_INTERNAL_ASSERT(fits(*binding.plan));
  plans_.add(start, binding.plan);
  if (constexpr size_t kManyNodes = 512; binding.plan->nodes.size() >= kManyNodes) {
    malloc_trim(0);  // Its trace took megabytes, which the allocator would hold on to.
  }
  if (code_.instructions[start].in_loop && is_slight(*binding.plan)) {
    call.frame.count_wasted_plan(binding);
  }
}

Position Executor::interpret(Call& call, Position position, std::string_view reason) {
  call.interrupts.poll();
  if (!call.recorder) {
    return interpreter_.run(call.frame, position);
  }
  const std::optional<PrivateGenerator> generator = call.recorder->generator_for(position);
  const Stopwatch stopwatch(call.recorder->fallback_of(position, reason, call.frame.registers()));
  return interpreter_.run(call.frame, position);
}

Position Executor::interpret_trip(Call& call, Position start) {
  Position position = start;
  do {
    position = interpret(call, position, "the trips of its loop have too many shapes to plan each");
  } while (position < code_.end() && code_.instructions[position].in_loop &&
           code_.instructions[position].kind != Instruction::Kind::LoopHead);
  return position;
}

Position Executor::run_segment(Call& call, Position start) {
  Frame::Binding& binding = call.frame.binding(start);
  if (binding.wasted_plans >= kMaxWastedPlans) {
    return interpret_trip(call, start);
  }
  find_plan(call, start, binding);
  const Plan& plan = *binding.plan;
  call.frame.run(binding, call.recorder ? call.recorder->steps_of(binding.plan) : std::span<Report::Step>(),
                 call.interrupts);
  return plan.end < code_.end() ? interpret(call, plan.end, plan.why_it_ends) : plan.end;
}

c10::IValue Executor::run(std::span<c10::IValue> arguments, Interrupts& interrupts, Recorder* recorder) {
  std::unique_ptr<Frame> frame = frames_.take();
  Call call{*frame, interrupts, recorder};
  const auto give_back = c10::make_scope_exit(
      [&] { frames_.put_back(std::move(frame), recorder ? 0 : 1, recorder ? 0 : call.plan_hits); });
  for (size_t i = 0; i < arguments.size(); ++i) {
    frame->set(code_.parameters[i], std::move(arguments[i]));
  }
  const bool plans = makes_plans_ && !caller_intercepts_operators();
  const Unwinding blocks;
  try {
    for (Position position = 0; position < code_.end();) {
      position = plans ? run_segment(call, position) : interpret(call, position, "the caller intercepts operators");
    }
  } catch (...) {
    blocks.unwind();
    throw;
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
