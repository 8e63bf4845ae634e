#include "ops/steps/loop.h"
#include "ops/steps/product.h"
#include "ops/tensor/layout.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using ops::Buffer;
using ops::Step;

class Hoister {
 public:
  Hoister(ops::Trace& trace, Uses& uses, std::span<Step> body, int64_t trips)
      : trace_(trace), uses_(uses), body_(body), trips_(trips), changing_(trace.buffers.size()) {
    for (const Step& step : body) {
      for (const TensorView& view : step.outputs) {
        changing_[view.buffer] = true;
        writes_arguments_ = writes_arguments_ || trace.buffer(view).kind == Buffer::Kind::Argument;
      }
    }
  }

  /// Whether the step, perhaps rewritten, can run once before the loop.
  bool hoist(Step& step) {
    if (step.is_barrier() || step.may_raise()) {
      return false;
    }
    const TensorView& out = step.outputs[0];
    if (uses_[out].writes != 1 || trace_.buffer(out).overwritten || !trace_.covers(out) ||
        std::ranges::any_of(step.inputs, [&](const TensorView& view) { return changes(view); })) {
      return false;
    }
    const auto moving = std::ranges::count_if(step.inputs, [](const TensorView& view) { return view.step != 0; });
    if (moving > 0 && !(moving == 1 && batch(step))) {
      return false;
    }
    changing_[out.buffer] = false;
    return true;
  }

 private:
  bool changes(const TensorView& view) const {
    return view.present() &&
           (changing_[view.buffer] || (writes_arguments_ && trace_.buffer(view).kind == Buffer::Kind::Argument));
  }

  /// Gives a product whose left operand moves with the loop an axis for the trips.
  bool batch(Step& step) {
    const TensorView out = step.outputs[0];
    if (!step.as<ops::Product>() || step.inputs[ops::kLeft].step == 0 ||
        trace_.buffer(out).bytes > kMaxBatchedBytes / trips_) {
      return false;
    }
    TensorView& left = step.inputs[ops::kLeft];
    const int64_t stride = std::exchange(left.step, 0);
    const bool backward = stride < 0;
    left.offset += backward ? (trips_ - 1) * stride : 0;
    repeat_product(trace_, step, trips_, std::abs(stride));
    for (Step& reader : body_) {
      for (TensorView& view : reader.inputs) {
        if (view.buffer == out.buffer) {
          view.offset += backward ? (trips_ - 1) * out.numel() : 0;
          view.step += backward ? -out.numel() : out.numel();
        }
      }
    }
    return true;
  }

  ops::Trace& trace_;
  Uses& uses_;
  std::span<Step> body_;
  int64_t trips_;
  std::vector<bool> changing_;
  bool writes_arguments_ = false;
};

}  // namespace

void hoist_from_loops(ops::Trace& trace) {
  const auto next_loop = [&](auto from) {
    return std::find_if(from, trace.steps.end(), [](const Step& step) { return step.as<ops::LoopBegin>(); });
  };
  auto begin = next_loop(trace.steps.begin());
  if (begin == trace.steps.end()) {
    return;
  }
  Uses uses(trace);
  while (begin != trace.steps.end()) {
    const auto end = std::find_if(begin, trace.steps.end(), [](const Step& step) { return step.as<ops::LoopEnd>(); });
    Hoister hoister(trace, uses, {begin + 1, end}, begin->as<ops::LoopBegin>()->trips);
    for (auto step = begin + 1; step != end; ++step) {
      if (hoister.hoist(*step)) {
        std::rotate(begin++, step, step + 1);
      }
    }
    begin = next_loop(end);
  }
}

}  // namespace stillrun
