#include "runtime/plan/passes/passes.h"

namespace stillrun {

void optimize(ops::Trace& trace, bool blas_only) {
  remove_dead_steps(trace);
  remove_duplicates(trace);
  hoist_from_loops(trace);
  batch_products(trace);
  accumulate_products(trace);
  if (!blas_only) {
    fuse_attention(trace);
  }
  fuse_pointwise(trace);
  elide_copies(trace);
  share_in_place(trace);
}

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

void erase_steps(ops::Trace& trace, const std::vector<bool>& erased) {
  std::erase_if(trace.steps, [&](const ops::Step& step) { return erased[&step - trace.steps.data()]; });
}

void remove_dead_steps(ops::Trace& trace) {
  std::vector<bool> read(trace.buffers.size());
  std::vector<bool> erased(trace.steps.size());
  for (size_t i = trace.steps.size(); i-- > 0;) {
    const ops::Step& step = trace.steps[i];
    const bool may_raise = step.as<ops::Gather>() || step.as<ops::AtenCall>();
    erased[i] = !may_raise && !step.is_barrier() && std::ranges::all_of(step.outputs, [&](const TensorView& view) {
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
