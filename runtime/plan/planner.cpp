#include "runtime/plan/planner.h"

#include "runtime/plan/assemble.h"
#include "runtime/plan/passes/passes.h"
#include "runtime/plan/tracer.h"

namespace stillrun {

namespace {

/// A step has at most 8 entries in the value table.
constexpr size_t kMaxRolledSteps = UINT16_MAX / 8;

std::vector<TensorView> results_of(const Plan& plan, const Boundary& boundary) {
  std::vector<TensorView> views;
  for (const Results::Item& item : plan.results.items) {
    if (item.kind == Results::Item::Kind::NewTensor) {
      views.push_back({item.spec, boundary[plan.arguments.size() + item.index], item.offset});
    }
  }
  return views;
}

/// Null if the plan would be too large.
std::shared_ptr<const Plan> try_plan(const Code& code, Position start, const c10::IValue* registers, int threads,
                                     const Options& options, WeightStore& weights, bool rolls_loops) {
  auto plan = std::make_shared<Plan>();
  plan->signature.threads = threads;
  plan->guarded = options.debug;

  Environment environment(code, registers, plan->signature);
  Tracer tracer(code, environment, weights, options.linear == Linear::Blas, rolls_loops);
  plan->end = tracer.run(start);
  plan->why_it_ends = tracer.reason();
  const Boundary boundary = environment.close(plan->end, *plan);
  ops::Trace& trace = environment.builder().trace;
  if (rolls_loops && trace.steps.size() > kMaxRolledSteps) {
    return nullptr;
  }
  optimize(trace, results_of(*plan, boundary), options, weights);
  environment.record_sharing();
  assemble(trace, boundary, options, weights, *plan);
  for (const Results::Item& item : plan->results.items) {
    weights.keep(item.value);  // The fallback reads the weights that a plan hands on.
  }
  return plan;
}

}  // namespace

std::shared_ptr<const Plan> make_plan(const Code& code, Position start, const c10::IValue* registers, int threads,
                                      const Options& options, WeightStore& weights) {
  // Each item that a rolled loop collected takes a step if it leaves the segment, which shows only at the end.
  auto plan = try_plan(code, start, registers, threads, options, weights, /*rolls_loops=*/true);
  return plan ? plan : try_plan(code, start, registers, threads, options, weights, /*rolls_loops=*/false);
}

}  // namespace stillrun
