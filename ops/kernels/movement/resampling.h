#pragma once

#include <vector>

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// Output `i` along an axis is the sum of `weights[t] * in[sources[t]]` for `t` from `starts[i]` to `starts[i + 1]`.
struct Taps {
  std::vector<int64_t> starts{0}, sources;
  std::vector<float> weights;

  int64_t outputs() const { return std::ssize(starts) - 1; }

  void add(int64_t source, float weight) {
    sources.push_back(source);
    weights.push_back(weight);
  }

  void end_output() { starts.push_back(std::ssize(sources)); }
};

/// Resizes one axis of float32 tensors with any strides. It is fast if another axis has stride 1 in both.
struct Resampling {
  Dims sizes;  ///< Of the output. None is 0.
  Dims in_strides, out_strides;
  int64_t axis = 0;
  Taps taps;
};

KernelPtr make_kernel(Resampling work, Target target);

}  // namespace stillrun::kernels
