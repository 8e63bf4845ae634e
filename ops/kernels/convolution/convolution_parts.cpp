// Along each axis the outputs fall into runs that use the same taps: near an edge some taps meet only padding, and in a
// transposed convolution each phase of the stride has its own. A run along y and one along x make a part.

#include <algorithm>
#include <numeric>

#include "ops/kernels/convolution/methods.h"

namespace stillrun::kernels {
namespace {

/// More runs along an axis than this are too short to pay.
constexpr size_t kMostRuns = 9;

/// Evenly spaced outputs along one axis, and the window that makes them.
struct Run {
  int64_t first = 0, step = 1, count = 0;
  TapRun taps;
  int64_t first_input = 0, stride = 1, dilation = 1;
};

/// Empty if there would be too many.
std::vector<Run> runs_inside(const WindowAxis& axis, int64_t outputs) {
  std::vector<Run> runs;
  for (int64_t output = 0; output < outputs && runs.size() <= kMostRuns; ++runs.back().count, ++output) {
    const Range inside = taps_inside(axis, output);
    const TapRun taps = inside.begin < inside.end ? TapRun{inside.begin, 1, inside.end - inside.begin} : TapRun();
    if (runs.empty() || runs.back().taps.first != taps.first || runs.back().taps.count != taps.count) {
      runs.push_back({.first = output,
                      .taps = taps,
                      .first_input = first_tap(axis, output) + taps.first * axis.dilation,
                      .stride = axis.stride,
                      .dilation = axis.dilation});
    }
  }
  return runs.size() <= kMostRuns ? runs : std::vector<Run>();
}

/// Tap `t` of input `i` lands on output `i * stride + t * dilation - padding`.
std::vector<Run> phases(const WindowAxis& axis, int64_t outputs) {
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  std::vector<Run> runs;
  for (int64_t phase = 0; phase < lesser(axis.stride, outputs); ++phase) {
    Run& run = runs.emplace_back(Run{.first = phase,
                                     .step = axis.stride,
                                     .count = ceil_div(outputs - phase, axis.stride),
                                     .taps = {.step = -axis.stride / common},
                                     .dilation = axis.dilation / common});
    for (int64_t tap = 0; tap < axis.size; ++tap) {
      if (const int64_t place = phase + axis.padding - tap * axis.dilation; place % axis.stride == 0) {
        run.taps.first = tap;
        run.first_input = place / axis.stride;
        ++run.taps.count;
      }
    }
  }
  return runs;
}

class ConvolutionInParts final : public Kernel {
 public:
  ConvolutionInParts(const Convolution& work, Target target) : filters_(work) {
    const Geometry g(work.window);
    const auto cut = work.transposed ? phases : runs_inside;
    const std::vector<Run> across = cut(g.x, g.out_width);
    for (const Run& y : cut(g.y, g.out_height)) {
      for (const Run& x : across) {
        parts_.push_back({make_direct_convolution(restricted(work, {y, x}), filters_, y.taps, x.taps, target),
                          g.out.offset(0, y.first, x.first),
                          addend_strides(work.epilogue).offset(0, y.first, x.first)});
        scratch_bytes_ = std::max(scratch_bytes_, parts_.back().kernel->scratch_bytes());
      }
    }
  }

  std::string_view name() const override { return "convolution_in_parts"; }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  std::optional<Packing> packing() const override { return parts_[0].kernel->packing(); }

  void run(const Operands& operands) const override {
    std::array<void*, EpilogueOperands::kInputs> inputs{};
    std::copy_n(operands.inputs, inputs.size(), inputs.begin());
    auto* const addend = static_cast<float*>(inputs.back());
    for (const Part& part : parts_) {
      inputs.back() = addend ? addend + part.addend_offset : nullptr;
      void* const out = static_cast<float*>(operands.outputs[0]) + part.out_offset;
      part.kernel->run({inputs.data(), &out, operands.scratch});
    }
  }

 private:
  struct Part {
    KernelPtr kernel;
    int64_t out_offset, addend_offset;
  };

  static Convolution restricted(Convolution work, const std::array<Run, 2>& runs) {
    Window& window = work.window;
    for (const int axis : {0, 1}) {
      const Run& run = runs[axis];
      window.out_sizes[2 + axis] = run.count;
      window.out_strides[2 + axis] *= run.step;
      window.size[axis] = greater(run.taps.count, 1);
      window.stride[axis] = run.stride;
      window.dilation[axis] = run.dilation;
      window.padding[axis] = -run.first_input;
      if (work.epilogue.has_addend) {
        work.epilogue.addend_strides[2 + axis] *= run.step;
      }
    }
    return work;
  }

  Filters filters_;
  std::vector<Part> parts_;
  size_t scratch_bytes_ = 0;
};

}  // namespace

KernelPtr make_convolution_in_parts(const Convolution& work, Target target) {
  return std::make_unique<ConvolutionInParts>(work, target);
}

double share_in_parts(const Window& window) {
  // Reading the weights of a tap counts like so many more pixels.
  constexpr int64_t kFetch = 6;
  const Geometry g(window);
  if (!g.padded()) {
    return 1;
  }
  const std::vector<Run> down = runs_inside(g.y, g.out_height), across = runs_inside(g.x, g.out_width);
  double time = 0;
  for (const Run& y : down) {
    for (const Run& x : across) {
      time +=
          static_cast<double>(y.taps.count * x.taps.count) * static_cast<double>(g.images * y.count * x.count + kFetch);
    }
  }
  return down.empty() || across.empty()
             ? 1
             : time / static_cast<double>(g.taps()) / static_cast<double>(g.out_pixels() + kFetch);
}

}  // namespace stillrun::kernels
