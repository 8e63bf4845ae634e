#include "runtime/plan/planner.h"

#include "runtime/plan/assemble.h"
#include "runtime/plan/passes/passes.h"
#include "runtime/plan/tracer.h"

namespace stillrun {

namespace {

/// A step has at most 7 entries in the value table.
constexpr size_t kMostSteps = UINT16_MAX / 7;

/// The fallback reads the weights that a plan hands on, and those of the instruction at which it ends.
void keep_weights_that_leave(const Plan& plan, const Code& code, Weights& weights) {
  for (const Results::Item& item : plan.results.items) {
    weights.keep(item.value);
  }
  for (const ValueId id : plan.end < code.end() ? code.instructions[plan.end].inputs : Values()) {
    weights.keep(code.registers[id].constant.value_or(c10::IValue()));
  }
}

/// Null if the plan would be too large.
std::shared_ptr<const Plan> try_plan(const Code& code, Position start, const c10::IValue* registers, int threads,
                                     const Options& options, Weights& weights, bool rolls_loops) {
  auto plan = std::make_shared<Plan>();
  plan->signature.threads = threads;
  plan->guarded = options.debug;

  Environment environment(code, registers, plan->signature);
  const bool blas_only = options.linear == Linear::Blas;
  Tracer tracer(code, environment, weights, blas_only, threads, rolls_loops);
  plan->end = tracer.run(start);
  plan->why_it_ends = tracer.reason();
  const Boundary boundary = environment.close(plan->end, *plan);
  ops::Trace& trace = environment.builder().trace;
  if (rolls_loops && trace.steps.size() > kMostSteps) {
    return nullptr;
  }
  optimize(trace, blas_only);
  environment.record_sharing();
  assemble(trace, boundary, weights, *plan);
  keep_weights_that_leave(*plan, code, weights);
  return plan;
}

}  // namespace

std::shared_ptr<const Plan> make_plan(const Code& code, Position start, const c10::IValue* registers, int threads,
                                      const Options& options, Weights& weights) {
  // Each item that a rolled loop collected takes a step if it leaves the segment, which shows only at the end.
  auto plan = try_plan(code, start, registers, threads, options, weights, /*rolls_loops=*/true);
  return plan ? plan : try_plan(code, start, registers, threads, options, weights, /*rolls_loops=*/false);
}

}  // namespace stillrun
