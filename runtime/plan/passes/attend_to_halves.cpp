#include "ops/steps/attention.h"
#include "ops/steps/pointwise.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {

void attend_to_halves(ops::Trace& trace) {
  const Uses uses(trace);
  bool has_changed = false;
  for (size_t index = 0; index < trace.steps.size(); ++index) {
    for (const size_t input : {ops::Attention::kKey, ops::Attention::kValue}) {
      ops::Step& step = trace.steps[index];
      const int writer = step.as<ops::Attention>() ? uses.buffers[step.inputs[input].buffer].writer : -1;
      if (writer < 0 || uses.region[writer] != uses.region[index] || !trace.buffer(step.inputs[input]).is_private()) {
        continue;
      }
      const ops::Step& cast = trace.steps[writer];
      if (cast.as<ops::Pointwise>() && cast.as<ops::Pointwise>()->program.instructions.size() == 1 &&
          cast.has_inputs(1) && c10::isReducedFloatingType(cast.inputs[0].dtype) && cast.inputs[0].is_unit(-1) &&
          cast.outputs[0] == step.inputs[input] && cast.outputs[0].dtype == c10::kFloat) {
        step.inputs[input] = cast.inputs[0];
        has_changed = true;
      }
    }
  }
  if (has_changed) {
    remove_dead_steps(trace);
  }
}

}  // namespace stillrun
