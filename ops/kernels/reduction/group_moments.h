#pragma once

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// The factor and the shift that standardise each group of channels of each sample, and then apply a weight and a bias.
/// The inputs are the samples, with stride 1 along the channels, and the weight and the bias, each contiguous or null.
/// Both outputs are contiguous over [sample, channel]. All are float32, and no size is 0.
struct GroupMoments {
  int64_t samples = 0, channels = 0, pixels = 0;
  int64_t sample_stride = 0, pixel_stride = 0;
  int64_t groups = 1;
  double epsilon = 0;
};

KernelPtr make_kernel(const GroupMoments& work, Target target);

}  // namespace stillrun::kernels
