#include "ops/steps/product.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using ops::kLeft;
using ops::kRight;
using ops::Step;

/// Whether the step could run as early as its left operand is there, and write wherever it is told to.
bool is_candidate(const ops::Trace& trace, Uses& uses, const Step& step) {
  if (!step.as<ops::Product>() || step.inputs[ops::kAddend].present()) {
    return false;
  }
  const TensorView& out = step.outputs[0];
  const auto is_fixed = [&](const TensorView& view) { return !view.present() || trace.constant(view); };
  return std::all_of(step.inputs.begin() + kRight, step.inputs.end(), is_fixed) && step.inputs[kLeft].step == 0 &&
         trace.buffer(out).is_private() && uses[out].writes == 1 && trace.covers(out);
}

/// Whether `next` is `first` with its left operand `distance` elements further on.
bool repeats(const Step& first, const Step& next, int64_t distance) {
  TensorView left = first.inputs[kLeft];
  left.offset += distance;
  return left == next.inputs[kLeft] &&
         std::equal(first.inputs.begin() + kRight, first.inputs.end(), next.inputs.begin() + kRight) &&
         same_layout(first.outputs[0], next.outputs[0]) &&
         first.as<ops::Product>()->blas == next.as<ops::Product>()->blas &&
         first.as<ops::Product>()->epilogue.alpha == next.as<ops::Product>()->epilogue.alpha;
}

}  // namespace

void batch_products(ops::Trace& trace) {
  Uses uses(trace);
  std::map<std::tuple<int, BufferId, BufferId, int64_t>, std::vector<int>> groups;  // By region and operands.
  for (int i = 0; i < std::ssize(trace.steps); ++i) {
    if (const Step& step = trace.steps[i]; is_candidate(trace, uses, step) && uses[step.inputs[kLeft]].writer < i) {
      const TensorView& right = step.inputs[kRight];
      groups[{uses.region[i], step.inputs[kLeft].buffer, right.buffer, right.offset}].push_back(i);
    }
  }

  std::vector<bool> erased(trace.steps.size());
  std::map<BufferId, std::pair<BufferId, int64_t>> moved;  // Each result, to its place among those of its batch.
  for (const auto& [key, steps] : groups) {
    for (std::span<const int> rest = steps; rest.size() > 1;) {
      Step& first = trace.steps[rest[0]];
      const TensorView out = first.outputs[0];
      const int64_t gap = trace.steps[rest[1]].inputs[kLeft].offset - first.inputs[kLeft].offset;
      const int64_t most = std::min(std::ssize(rest), kMaxBatchedBytes / out.span_bytes());
      int64_t count = 1;
      for (; gap > 0 && count < most && repeats(first, trace.steps[rest[count]], count * gap); ++count) {
        moved[trace.steps[rest[count]].outputs[0].buffer] = {out.buffer, count * out.numel()};
        erased[rest[count]] = true;
      }
      if (count > 1) {
        repeat_product(trace, first, count, gap);
      }
      rest = rest.subspan(count);
    }
  }
  erase_steps(trace, erased);
  for (Step& step : trace.steps) {
    for (TensorView& view : step.inputs) {
      if (const auto place = moved.find(view.buffer); place != moved.end()) {
        view.buffer = place->second.first;
        view.offset += place->second.second;
      }
    }
  }
}

void repeat_product(ops::Trace& trace, Step& product, int64_t count, int64_t gap) {
  product.inputs[kLeft] = product.inputs[kLeft].insert(0, count, gap);
  for (const size_t input : {kRight, ops::kAddend}) {
    product.inputs[input] = product.inputs[input].present() ? product.inputs[input].insert(0, count) : TensorView();
  }
  TensorView& out = product.outputs[0];
  trace.buffer(out).bytes *= count;
  out = out.insert(0, count, out.numel());
}

}  // namespace stillrun
