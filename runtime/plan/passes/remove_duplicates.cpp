#include <numeric>

#include "ops/steps/pointwise.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using ops::Step;

/// Only so many earlier readers of a buffer are compared with, which keeps the pass linear.
constexpr size_t kMaxCompared = 8;

bool same_work(const Step& a, const Step& b) {
  return std::ranges::equal(a.as<ops::Pointwise>()->program.instructions, b.as<ops::Pointwise>()->program.instructions,
                            ops::is_same) &&
         std::ranges::equal(a.inputs, b.inputs) && a.outputs[0].dtype == b.outputs[0].dtype &&
         same_layout(a.outputs[0], b.outputs[0]);
}

}  // namespace

void remove_duplicates(ops::Trace& trace) {
  const Uses uses(trace);
  std::vector<bool> erased(trace.steps.size());
  std::vector<BufferId> original(trace.buffers.size());
  std::iota(original.begin(), original.end(), 0);
  std::vector<c10::SmallVector<size_t, kMaxCompared>> readers(trace.buffers.size());
  for (size_t i = 0; i < trace.steps.size(); ++i) {
    Step& step = trace.steps[i];
    for (TensorView& view : step.inputs) {
      view.buffer = view.present() ? original[view.buffer] : kNoBuffer;
    }
    if (!step.as<ops::Pointwise>() || step.inputs.empty() || !trace.buffer(step.outputs[0]).is_private()) {
      continue;
    }
    auto& earlier = readers[step.inputs[0].buffer];
    const auto* same = std::ranges::find_if(earlier, [&](size_t other) {
      return uses.region[other] == uses.region[i] && same_work(trace.steps[other], step);
    });
    if (same != earlier.end()) {
      original[step.outputs[0].buffer] = trace.steps[*same].outputs[0].buffer;
      erased[i] = true;
    } else if (earlier.size() < kMaxCompared) {
      earlier.push_back(i);
    }
  }
  erase_steps(trace, erased);
}

}  // namespace stillrun
