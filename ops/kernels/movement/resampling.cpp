#include "ops/kernels/movement/resampling.h"

#include <array>

#include "ops/kernels/integers.h"
#include "ops/kernels/loop_nest.h"
#include "ops/kernels/movement/movement_loops.h"
#include "ops/kernels/parallel.h"

namespace stillrun::kernels {
namespace {

enum Operand : size_t { kIn, kOut };

LoopNest other_axes(const Resampling& work) {
  Dims sizes = work.sizes;
  sizes[work.axis] = 1;
  LoopNest loops(sizes, std::array{work.in_strides.data(), work.out_strides.data()});
  loops.sort_by(kOut);
  loops.coalesce();
  return loops;
}

class ResamplingKernel final : public Kernel {
 public:
  ResamplingKernel(Resampling work, Target target)
      : work_(std::move(work)), lines_(other_axes(work_)), loop_(loops_for<MovementLoops>(target.isa).resample) {
    if (const auto loops = lines_.loops();
        !loops.empty() && loops.back().strides == decltype(LoopNest::Loop::strides){1, 1}) {
      length_ = lines_.take_innermost().size;
    }
    const auto taps = static_cast<double>(lines_.iterations() * std::ssize(work_.taps.sources));
    tasks_ = task_count(target, runs(), taps * (4 + static_cast<double>(length_) / 4));
  }

  std::string_view name() const override { return "resample"; }

  void run(const Operands& operands) const override {
    const int64_t outputs = work_.taps.outputs();
    for_each_task(tasks_, runs(), [&](int /*task*/, int64_t begin, int64_t end) {
      for (int64_t line = begin / outputs; line * outputs < end; ++line) {
        loop_({.in = static_cast<const float*>(operands.inputs[0]) + lines_.offset(line, kIn),
               .out = static_cast<float*>(operands.outputs[0]) + lines_.offset(line, kOut),
               .in_step = work_.in_strides[work_.axis],
               .out_step = work_.out_strides[work_.axis],
               .length = length_,
               .begin = greater(begin - line * outputs, 0),
               .end = lesser(end - line * outputs, outputs),
               .starts = work_.taps.starts.data(),
               .sources = work_.taps.sources.data(),
               .weights = work_.taps.weights.data()});
      }
    });
  }

 private:
  int64_t runs() const { return lines_.iterations() * work_.taps.outputs(); }

  Resampling work_;
  LoopNest lines_;
  void (*loop_)(const ResampledRuns&);
  int64_t length_ = 1;
  int tasks_;
};

}  // namespace

KernelPtr make_kernel(Resampling work, Target target) {
  return std::make_unique<ResamplingKernel>(std::move(work), target);
}

}  // namespace stillrun::kernels
