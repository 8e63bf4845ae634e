#include <numeric>

#include "runtime/plan/passes/passes.h"

namespace stillrun {

using ops::Buffer;
using ops::Step;

void share_in_place(ops::Trace& trace) {
  const std::vector<Lifetime> lifetimes = find_lifetimes(trace);
  std::vector<BufferId> home(trace.buffers.size());
  std::iota(home.begin(), home.end(), 0);
  // From the last step back, so that a whole chain ends up in the buffer of its last link, which may be a result.
  for (auto index = static_cast<uint32_t>(trace.steps.size()); index-- > 0;) {
    const Step& step = trace.steps[index];
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      const TensorView& in = step.inputs[i];
      const TensorView& out = step.outputs[0];
      if (in.present() && step.may_overwrite(i) && trace.buffer(in).kind == Buffer::Kind::Temporary &&
          trace.buffer(out).kind != Buffer::Kind::Argument && lifetimes[in.buffer].last == index &&
          lifetimes[out.buffer].first == index && same_layout(in, out) && trace.covers(in) && trace.covers(out) &&
          std::ranges::count(step.inputs, in.buffer, &TensorView::buffer) == 1) {
        home[in.buffer] = home[out.buffer];
        break;
      }
    }
  }
  for (Step& step : trace.steps) {
    for (TensorView* view : step.views()) {
      view->buffer = home[view->buffer];
    }
  }
}

}  // namespace stillrun
