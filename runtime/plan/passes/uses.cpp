// What the passes ask about the buffers of a trace.

#include "ops/steps/loop.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {

Uses::Uses(const ops::Trace& trace) : buffers(trace.buffers.size()) {
  region.reserve(trace.steps.size());
  int current = 0;
  for (const ops::Step& step : trace.steps) {
    for (const TensorView& view : step.inputs) {
      if (view.present()) {
        ++(*this)[view].reads;
      }
    }
    for (const TensorView& view : step.outputs) {
      ++(*this)[view].writes;
      (*this)[view].writer = static_cast<int>(region.size());
    }
    region.push_back(step.is_barrier() ? current + 1 : current);
    current += step.is_barrier() ? 2 : 0;
  }
}

int Uses::private_writer(const ops::Trace& trace, const TensorView& view, int reader) const {
  const Use& use = buffers[view.buffer];
  const bool is_private = use.reads == 1 && use.writes == 1 && trace.buffer(view).is_private() &&
                          region[use.writer] == region[reader] && trace.covers(view);
  return is_private ? use.writer : -1;
}

std::vector<Lifetime> find_lifetimes(const ops::Trace& trace) {
  std::vector<Lifetime> lifetimes(trace.buffers.size(), {.first = UINT32_MAX});
  std::optional<uint32_t> loop;
  std::vector<BufferId> across_trips;
  for (uint32_t i = 0; i < trace.steps.size(); ++i) {
    const ops::Step& step = trace.steps[i];
    for (const TensorView* view : step.views()) {
      Lifetime& lifetime = lifetimes[view->buffer];
      lifetime = {static_cast<size_t>(trace.buffer(*view).bytes), std::min(lifetime.first, i), i};
      if (loop && (lifetime.first <= *loop || view->step != 0)) {
        lifetime.first = std::min(lifetime.first, *loop);
        across_trips.push_back(view->buffer);
      }
    }
    if (step.as<ops::LoopBegin>()) {
      loop = i;
    } else if (step.as<ops::LoopEnd>()) {
      loop.reset();
      for (const BufferId buffer : std::exchange(across_trips, {})) {
        lifetimes[buffer].last = i;
      }
    }
  }
  return lifetimes;
}

}  // namespace stillrun
