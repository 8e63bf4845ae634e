#include <algorithm>

#include "ops/steps/loop.h"
#include "ops/trace/trace.h"

namespace stillrun::ops {
namespace {

class Verifier {
 public:
  Verifier(const Trace& trace, std::string_view stage) : trace_(trace), stage_(stage), written_(trace.buffers.size()) {}

  void run() {
    for (const Step& step : trace_.steps) {
      check_step(step);
      ++index_;
    }
    check(trips_ == 0, "a loop has no end");
    for (size_t id = 0; id < written_.size(); ++id) {
      const Buffer& buffer = trace_.buffers[id];
      check(buffer.kind != Buffer::Kind::Result || buffer.bytes == 0 || written_[id], "no step writes a result");
    }
  }

 private:
  void check(bool holds, const char* fault) const {
    TORCH_CHECK(holds, "stillrun: a bug in the planner. After ", stage_, ", at step ", index_, ", ", fault, ":\n",
                trace_);
  }

  void check_step(const Step& step) {
    if (const auto* loop = step.as<LoopBegin>()) {
      check(trips_ == 0 && loop->trips > 0, "a loop has no trips, or lies in another");
      trips_ = loop->trips;
    } else if (step.as<LoopEnd>()) {
      check(std::exchange(trips_, 0) > 0, "a loop ends that never began");
    }
    std::ranges::for_each(step.views(), [&](const TensorView* view) { check_bounds(*view); });
    check(step.work->operands_fit(step), "the operands do not fit the kind of step");
    check(step.strides_fit(), "the kernel cannot take the strides");
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      if (step.inputs[i].present()) {
        check_read(step, i);
      }
    }
    std::ranges::for_each(step.outputs, [&](const TensorView& view) { check_write(view); });
  }

  void check_bounds(const TensorView& view) const {
    check(view.buffer >= 0 && view.buffer < std::ssize(trace_.buffers), "a view has no buffer");
    check(std::ssize(view.strides) == view.rank(), "a view lacks a stride for each axis");
    check(view.step == 0 || trips_ > 0, "a view moves outside any loop");
    const int64_t last = view.offset + view.step * std::max<int64_t>(trips_ - 1, 0);
    check(view.numel() == 0 ||
              (std::min(view.offset, last) >= 0 &&
               std::max(view.offset, last) * view.element_bytes() + view.span_bytes() <= trace_.buffer(view).bytes),
          "a view reaches outside its buffer");
  }

  void check_read(const Step& step, size_t input) const {
    const TensorView& view = step.inputs[input];
    const Buffer& buffer = trace_.buffer(view);
    check(buffer.is_constant() || buffer.kind == Buffer::Kind::Argument || written_[view.buffer] || view.numel() == 0,
          "a buffer is read before any step writes it");
    check(step.may_overwrite(input) || std::ranges::find(step.outputs, view) == step.outputs.end(),
          "the step overwrites an input that its kernel still needs");
  }

  void check_write(const TensorView& view) {
    check(view.present(), "an output is absent");
    const Buffer& buffer = trace_.buffer(view);
    check(!buffer.is_constant(), "a constant is written");
    check(buffer.kind != Buffer::Kind::Argument || buffer.overwritten, "an argument is written unannounced");
    for (int64_t axis = 0; axis < view.rank(); ++axis) {
      check(view.shape[axis] == 1 || view.strides[axis] != 0, "an output repeats its elements");
    }
    written_[view.buffer] = true;
  }

  const Trace& trace_;
  std::string_view stage_;
  std::vector<bool> written_;
  size_t index_ = 0;
  int64_t trips_ = 0;  // Of the loop that the step lies in, and else 0.
};

}  // namespace

void verify(const Trace& trace, std::string_view stage) {
  Verifier(trace, stage).run();
}

}  // namespace stillrun::ops
