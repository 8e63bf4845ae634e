#include "runtime/plan/planner.h"

#include "runtime/plan/assemble.h"
#include "runtime/plan/passes/passes.h"
#include "runtime/plan/tracer.h"

namespace stillrun {

std::shared_ptr<const Plan> make_plan(const Code& code, Position start, const c10::IValue* registers, int threads,
                                      const Options& options, PackedWeights& weights) {
  auto plan = std::make_shared<Plan>();
  plan->signature.threads = threads;
  plan->guarded = options.debug;

  Environment environment(code, registers, plan->signature);
  plan->end = Tracer(code, environment, options.linear == Linear::Blas, threads).run(start);
  const Boundary boundary = environment.close(plan->end, *plan);
  ops::Trace& trace = environment.builder().trace;
  optimize(trace);
  environment.record_sharing();
  assemble(trace, boundary, weights, *plan);
  return plan;
}

}  // namespace stillrun
