#include "runtime/plan/passes/passes.h"

namespace stillrun {

void remove_dead_steps(ops::Trace& trace) {
  std::vector<bool> read(trace.buffers.size());
  std::vector<bool> erased(trace.steps.size());
  for (size_t i = trace.steps.size(); i-- > 0;) {
    const ops::Step& step = trace.steps[i];
    erased[i] =
        !step.may_raise() && !step.is_barrier() && std::ranges::all_of(step.outputs, [&](const TensorView& view) {
          return !read[view.buffer] && trace.buffer(view).kind == ops::Buffer::Kind::Temporary;
        });
    for (const TensorView& view : step.inputs) {
      if (!erased[i] && view.present()) {
        read[view.buffer] = true;
      }
    }
  }
  erase_steps(trace, erased);
}

}  // namespace stillrun
