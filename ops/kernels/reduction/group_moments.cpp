#include "ops/kernels/reduction/group_moments.h"

#include <algorithm>
#include <cmath>

#include "ops/kernels/integers.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/reduction/reduce_loops.h"

namespace stillrun::kernels {
namespace {

/// Sums in float32 over so many pixels stay accurate. Those of such blocks add up in float64.
constexpr int64_t kBlockPixels = 128;

class GroupMomentsKernel final : public Kernel {
 public:
  GroupMomentsKernel(const GroupMoments& work, Target target)
      : work_(work), add_moments_(loops_for<ReduceLoops>(target.isa).add_moments) {
    const int64_t pixels = work.samples * work.pixels;
    tasks_ = task_count(target, pixels, static_cast<double>(pixels * work.channels) / 4);
    parts_ = lesser(ceil_div(tasks_, work.samples), work.pixels);
  }

  std::string_view name() const override { return "group_moments"; }

  size_t scratch_bytes() const override { return work_.samples * parts_ * work_.channels * sizeof(Moments); }

  void run(const Operands& operands) const override {
    const auto* samples = static_cast<const float*>(operands.inputs[0]);
    auto* moments = reinterpret_cast<Moments*>(operands.scratch);
    for_each_task(tasks_, work_.samples * parts_, [&](int /*task*/, int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        sum_part(samples + part / parts_ * work_.sample_stride, part % parts_, moments + part * work_.channels);
      }
    });
    for (int64_t sample = 0; sample < work_.samples; ++sample) {
      for (int64_t group = 0; group < work_.groups; ++group) {
        finish_group(operands, sample, group, moments + sample * parts_ * work_.channels);
      }
    }
  }

 private:
  /// Each channel is measured from its first pixel, so that a large mean does not swamp the spread.
  void sum_part(const float* sample, int64_t part, Moments* moments) const {
    std::fill_n(moments, work_.channels, Moments{});
    const int64_t end = work_.pixels * (part + 1) / parts_;
    for (int64_t pixel = work_.pixels * part / parts_; pixel < end; pixel += kBlockPixels) {
      add_moments_({.pixels = sample + pixel * work_.pixel_stride,
                    .origins = sample,
                    .count = lesser(kBlockPixels, end - pixel),
                    .stride = work_.pixel_stride,
                    .channels = work_.channels,
                    .moments = moments});
    }
  }

  void finish_group(const Operands& operands, int64_t sample, int64_t group, const Moments* moments) const {
    const auto input = [&](int i) { return static_cast<const float*>(operands.inputs[i]); };
    const float* origins = input(0) + sample * work_.sample_stride;
    const int64_t width = work_.channels / work_.groups, first = group * width;
    Moments total{};
    for (int64_t channel = first; channel < first + width; ++channel) {
      Moments own{};
      for (int64_t part = 0; part < parts_; ++part) {
        add_to(own, moments[part * work_.channels + channel], 0, 0);
      }
      add_to(total, own, work_.pixels, static_cast<double>(origins[channel]) - origins[first]);
    }
    const auto count = static_cast<double>(width * work_.pixels);
    const double offset = total.sum / count, mean = origins[first] + offset;
    const double share = 1 / std::sqrt(std::max(total.squares / count - offset * offset, 0.0) + work_.epsilon);
    for (int64_t channel = first; channel < first + width; ++channel) {
      const auto factor = static_cast<float>(input(1) ? share * input(1)[channel] : share);
      const int64_t place = sample * work_.channels + channel;
      static_cast<float*>(operands.outputs[0])[place] = factor;
      static_cast<float*>(operands.outputs[1])[place] =
          static_cast<float>((input(2) ? input(2)[channel] : 0) - mean * factor);
    }
  }

  GroupMoments work_;
  void (*add_moments_)(const MomentBlock&);
  int64_t parts_;  // Of each sample.
  int tasks_;
};

}  // namespace

KernelPtr make_kernel(const GroupMoments& work, Target target) {
  return std::make_unique<GroupMomentsKernel>(work, target);
}

}  // namespace stillrun::kernels
