#include "ops/steps/copy.h"
#include "ops/steps/loop.h"
#include "ops/tensor/layout.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using ops::Step;

class Elider {
 public:
  explicit Elider(ops::Trace& trace) : trace_(trace), erased_(trace.steps.size()), views_(trace.buffers.size()) {
    int loop = -1;
    for (int i = 0; i < std::ssize(trace.steps); ++i) {
      Step& step = trace.steps[i];
      loop = step.as<ops::LoopBegin>() ? i : step.as<ops::LoopEnd>() ? -1 : loop;
      loop_of_.push_back(loop);
      for (TensorView* view : step.views()) {
        views_[view->buffer].push_back({i, view});
      }
    }
  }

  /// Last copy first, so that the pieces of nested `cat`s move once, straight to their final place.
  void run() {
    for (int i = static_cast<int>(trace_.steps.size()); i-- > 0;) {
      erased_[i] = trace_.steps[i].as<ops::Copy>() && may_elide(i) && move_source(i);
    }
    erase_steps(trace_, erased_);
  }

 private:
  struct Use {
    int step;
    TensorView* view;
  };

  bool may_elide(int index) {
    const TensorView& from = trace_.steps[index].inputs[0];
    const TensorView& to = trace_.steps[index].outputs[0];
    if (!trace_.buffer(from).is_private() || !trace_.covers(from) || from.buffer == to.buffer) {
      return false;
    }
    const auto& uses = views_[from.buffer];
    if (!trace_.buffer(to).overwritten) {
      return to.step == 0 ||
             std::ranges::all_of(uses, [&](const Use& use) { return loop_of_[use.step] == loop_of_[index]; });
    }
    // The write happens earlier now, so nothing may come between, and the producer must not read what it changes.
    const Step& producer = trace_.steps[uses[0].step];
    if (uses.size() != 2 || uses[0].step != index - 1 || producer.work->may_fail_midway()) {
      return false;
    }
    const std::optional<TensorView> written = relocate(*uses[0].view, from, to);
    for (size_t i = 0; i < producer.inputs.size() && written; ++i) {
      if (!(producer.may_overwrite(i) && producer.inputs[i] == *written) &&
          trace_.shares_storage(producer.inputs[i].buffer, to.buffer)) {
        return false;
      }
    }
    return true;
  }

  bool move_source(int index) {
    const TensorView from = trace_.steps[index].inputs[0];
    const TensorView to = trace_.steps[index].outputs[0];
    auto& uses = views_[from.buffer];
    c10::SmallVector<TensorView, 4> others;
    for (const Use& use : uses) {
      std::optional<TensorView> moved = relocate(*use.view, from, to);
      if (!moved) {
        return false;
      }
      others.push_back(std::move(*moved));
    }
    const auto swap_all = [&] {
      for (size_t i = 0; i < uses.size(); ++i) {
        std::swap(*uses[i].view, others[i]);
      }
    };
    swap_all();
    if (!std::ranges::all_of(uses, [&](const Use& use) { return trace_.steps[use.step].strides_fit(); })) {
      swap_all();
      return false;
    }
    if (trace_.buffer(to).overwritten) {
      trace_.steps[uses[0].step].overwrites = true;
    }
    views_[to.buffer].append(uses.begin(), uses.end());
    return true;
  }

  ops::Trace& trace_;
  std::vector<bool> erased_;
  std::vector<int> loop_of_;
  std::vector<c10::SmallVector<Use, 3>> views_;  // Of each buffer.
};

}  // namespace

void elide_copies(ops::Trace& trace) {
  Elider(trace).run();
}

}  // namespace stillrun
