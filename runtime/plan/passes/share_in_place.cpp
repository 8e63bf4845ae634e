#include <numeric>

#include "runtime/plan/passes/passes.h"

namespace stillrun {

using ops::Buffer;
using ops::Step;

std::vector<Lifetime> find_lifetimes(const ops::Trace& trace) {
  std::vector<Lifetime> lifetimes(trace.buffers.size(), {.first = UINT32_MAX});
  std::optional<uint32_t> loop;
  std::vector<BufferId> across_trips;
  for (uint32_t i = 0; i < trace.steps.size(); ++i) {
    const Step& step = trace.steps[i];
    const auto touch = [&](const TensorView& view) {
      if (!view.present()) {
        return;
      }
      Lifetime& lifetime = lifetimes[view.buffer];
      lifetime = {static_cast<size_t>(trace.buffer(view).bytes), std::min(lifetime.first, i), i};
      if (loop && (lifetime.first <= *loop || view.step != 0)) {
        lifetime.first = std::min(lifetime.first, *loop);
        across_trips.push_back(view.buffer);
      }
    };
    std::ranges::for_each(step.inputs, touch);
    std::ranges::for_each(step.outputs, touch);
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
    for (const std::span<TensorView> views :
         {std::span<TensorView>(step.inputs), std::span<TensorView>(step.outputs)}) {
      for (TensorView& view : views) {
        view.buffer = view.present() ? home[view.buffer] : kNoBuffer;
      }
    }
  }
}

}  // namespace stillrun
