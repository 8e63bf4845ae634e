#include "ops/kernels/reduction/reduce.h"

#include <array>

#include "ops/kernels/integers.h"
#include "ops/kernels/loop_nest.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/reduction/reduce_loops.h"

namespace stillrun::kernels {
namespace {

enum Operand : size_t { kIn, kOut };

class ReduceKernel final : public Kernel {
 public:
  ReduceKernel(const Reduce& work, Target target)
      : outer_(work.sizes, std::array{work.in_strides.data(), work.out_strides.data()}),
        length_(work.length),
        stride_(work.length == 1 ? 0 : work.stride) {
    outer_.sort_by(kIn);
    outer_.coalesce();
    inner_ = outer_.take_innermost();

    const auto& loops = loops_for<ReduceLoops>(target.isa);
    const bool is_across = stride_ != 1 && inner_.strides[kIn] == 1;
    loop_ = (is_across ? loops.across : loops.along)[static_cast<size_t>(work.kind)];

    const int64_t lines = outer_.iterations(), outputs = lines * inner_.size;
    const int tasks =
        task_count(target, outputs, static_cast<double>(outputs) * (static_cast<double>(length_) / 8 + 2));
    run_length_ = round_up(ceil_div(inner_.size, ceil_div(tasks, lines)), is_across ? kLineFloats : 1);
    runs_per_line_ = ceil_div(inner_.size, run_length_);
    runs_ = lines * runs_per_line_;
    tasks_ = static_cast<int>(lesser(tasks, runs_));
  }

  std::string_view name() const override { return "reduce"; }

  void run(const Operands& operands) const override {
    const auto* in = static_cast<const float*>(operands.inputs[0]);
    auto* out = static_cast<float*>(operands.outputs[0]);
    for_each_task(tasks_, runs_, [&](int, int64_t begin, int64_t end) {
      for (int64_t run = begin; run < end; ++run) {
        const int64_t line = runs_per_line_ == 1 ? run : run / runs_per_line_;
        const int64_t first = (run - line * runs_per_line_) * run_length_;
        loop_({.in = in + outer_.offset(line, kIn) + first * inner_.strides[kIn],
               .out = out + outer_.offset(line, kOut) + first * inner_.strides[kOut],
               .count = lesser(run_length_, inner_.size - first),
               .in_stride = inner_.strides[kIn],
               .out_stride = inner_.strides[kOut],
               .length = length_,
               .stride = stride_});
      }
    });
  }

 private:
  LoopNest outer_;
  LoopNest::Loop inner_;
  int64_t length_, stride_;
  ReduceLoop loop_;
  int64_t run_length_, runs_per_line_, runs_;
  int tasks_;
};

}  // namespace

KernelPtr make_kernel(const Reduce& work, Target target) {
  return std::make_unique<ReduceKernel>(work, target);
}

}  // namespace stillrun::kernels
