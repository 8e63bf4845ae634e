#include <algorithm>

#include "ops/kernels/convolution/window_loops.h"
#include "ops/kernels/loop_nest.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/quantized/activation_format.h"
#include "ops/kernels/rows/on_rows.h"

namespace stillrun::kernels {
namespace {

class QuantizeKernel final : public Kernel {
 public:
  QuantizeKernel(const Quantize& work, Target target)
      : loops_(loops_for<QuantizeLoops>(target.isa)),
        staging_(loops_for<StagingLoops>(target.isa)),
        format_(work.format),
        runs_({work.sizes.data(), work.sizes.size() - 1}, std::array{work.strides.data()}),
        rows_(runs_.iterations()),
        sample_rows_(format_.by_image ? rows_ / work.sizes[0] : 1),
        column_stride_(format_.width == 1 ? 1 : work.strides.back()),
        tasks_(task_count(target, rows_, static_cast<double>(rows_) * static_cast<double>(format_.width + 32) / 3)) {
    parts_ = ceil_div(tasks_, rows_ / sample_rows_);
    runs_.coalesce();
    run_ = runs_.take_innermost();
    most_rows_ = column_stride_ == 1 ? rows_ : round_up(ceil_div(target.caches.l1 / 4, format_.width), kLineFloats);
    task_floats_ = column_stride_ == 1 ? 0 : round_up(most_rows_ * format_.width + kStagingSlack, kLineFloats);
  }

  std::string_view name() const override { return "quantize"; }
  bool skips_rows() const override { return !format_.by_image && !format_.range; }
  size_t scratch_bytes() const override {
    return tasks_ * task_floats_ * sizeof(float) +
           std::max(clipped_samples() * sizeof(Clipping), measured_parts() * sizeof(Bounds));
  }

  void run(const Operands& operands) const override {
    auto* const quantized = static_cast<uint8_t*>(operands.outputs[0]);
    auto* const scales = reinterpret_cast<QuantParams*>(quantized + format_.scales_offset(rows_));
    const auto for_each_share = [&](int64_t items, const auto& body) {
      for_each_task(static_cast<int>(lesser(tasks_, items)), items, [&](int task, int64_t begin, int64_t end) {
        float* scratch = reinterpret_cast<float*>(operands.scratch) + task * task_floats_;
        body(Call{static_cast<const float*>(operands.inputs[0]), quantized, scratch}, Range{begin, end});
      });
    };
    if (!format_.has_scales() || (!format_.range && !format_.by_image)) {
      const auto listed = skips_rows() ? operands.rows : std::nullopt;
      return for_each_share(listed ? std::ssize(*listed) : rows_, [&](const Call& call, Range share) {
        const auto round = [&](const FloatRows& run, int64_t row) {
          format_.has_scales() ? loops_.encode_groups(run, format_.group, scales + row * format_.groups())
                               : loops_.round_to_bfloat16(run);
        };
        listed ? for_each_range(listed->subspan(share.begin, share.end - share.begin),
                                [&](int64_t begin, int64_t end) {
                                  for_each_run(call, {begin, end}, round);
                                })
               : for_each_run(call, share, round);
      });
    }

    const int64_t samples = rows_ / sample_rows_;
    if (format_.range) {
      std::fill_n(scales, samples, format_.fixed_scale());
    } else {
      auto* const bounds = reinterpret_cast<Bounds*>(operands.scratch + tasks_ * task_floats_ * sizeof(float));
      for_each_share(samples * parts_, [&](const Call& call, Range share) { measure(call, share, bounds); });
      for (int64_t sample = 0; sample < samples; ++sample) {
        const std::span own(bounds + sample * parts_, parts_);
        scales[sample] = scale_for(std::ranges::min(own, {}, &Bounds::low).low,
                                   std::ranges::max(own, {}, &Bounds::high).high, format_.top());
      }
    }
    const std::span clipping(reinterpret_cast<Clipping*>(operands.scratch + tasks_ * task_floats_ * sizeof(float)),
                             clipped_samples());
    std::ranges::fill(clipping, Clipping{});
    do {
      for_each_share(rows_, [&](const Call& call, Range rows) { encode(call, rows, scales, clipping); });
    } while (format_.widen(clipping, scales, sample_rows_ * format_.width));
  }

 private:
  struct Call {
    const float* floats;
    uint8_t* quantized;
    float* scratch;
  };

  struct Bounds {
    float low = 0, high = 0;
  };

  size_t measured_parts() const { return format_.by_image && !format_.range ? rows_ / sample_rows_ * parts_ : 0; }
  size_t clipped_samples() const { return format_.may_widen() ? rows_ / sample_rows_ : 0; }

  /// Calls `body(run, first_row)` on evenly spaced rows, which are staged if their columns are not adjacent.
  template <class Body>
  void for_each_run(const Call& call, Range rows, const Body& body) const {
    for (int64_t row = rows.begin, count = 0; row < rows.end; row += count) {
      count = std::min({rows.end - row, run_.size - row % run_.size, most_rows_});
      FloatRows run{.data = call.floats + runs_.offset(row / run_.size, 0) + row % run_.size * run_.strides[0],
                    .count = count,
                    .stride = run_.strides[0],
                    .width = format_.width,
                    .factors = format_.factors.empty() ? nullptr : format_.factors.data(),
                    .quantized = call.quantized + row * format_.row_bytes(),
                    .out_stride = format_.row_bytes(),
                    .top = format_.top()};
      if (column_stride_ != 1) {
        staging_.stage(run.data, {run.width, 1, count, column_stride_, 0, run.stride}, {0, 0, 1, count}, call.scratch,
                       0, 0);
        run.data = call.scratch;
        run.stride = run.width;
      }
      body(run, row);
    }
  }

  void measure(const Call& call, Range parts, Bounds* bounds) const {
    for (int64_t part = parts.begin; part < parts.end; ++part) {
      Bounds own;
      for_each_run(call, {part * sample_rows_ / parts_, (part + 1) * sample_rows_ / parts_},
                   [&](const FloatRows& run, int64_t /*row*/) { loops_.measure(run, own.low, own.high); });
      bounds[part] = own;
    }
  }

  void encode(const Call& call, Range rows, QuantParams* scales, std::span<Clipping> clipping) const {
    for (int64_t sample = rows.begin / sample_rows_; sample * sample_rows_ < rows.end; ++sample) {
      const QuantParams scale = load_scale(scales[sample]);
      const Range own{greater(rows.begin, sample * sample_rows_), lesser(rows.end, (sample + 1) * sample_rows_)};
      for_each_run(call, own, [&](const FloatRows& run, int64_t /*row*/) {
        if (!loops_.encode(run, scale, clipping.empty() ? nullptr : &clipping[sample])) {
          spoil(scales[sample]);
        }
      });
    }
  }

  const QuantizeLoops& loops_;
  const StagingLoops& staging_;
  ActivationFormat format_;
  LoopNest runs_;
  LoopNest::Loop run_;
  int64_t rows_, sample_rows_, column_stride_;
  int64_t most_rows_, task_floats_;
  int tasks_;
  int64_t parts_;  // Of a sample, which tasks measure apart.
};

}  // namespace

KernelPtr make_kernel(const Quantize& work, Target target) {
  return std::make_unique<QuantizeKernel>(work, target);
}

}  // namespace stillrun::kernels
