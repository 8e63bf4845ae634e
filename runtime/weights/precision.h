#pragma once

// Rounds the weights of a program to a lower precision.

#include "ops/kernels/formats/packing.h"
#include "runtime/program/program.h"
#include "runtime/weights/weight.h"

namespace stillrun {

/// What calibration, or a model that came quantised, says of one weight.
struct Advice {
  at::Tensor weight;  ///< On a storage of the program. Advice to stay in float32 holds for the whole storage.
  int64_t column_stride = 0;
  kernels::Recipe recipe;  ///< It is adapted to what the kernels can read.
};

struct Reduced {
  Program program;
  std::vector<std::shared_ptr<Weight>> weights;  ///< While these last, an engine takes them with no copy.
};

/// Each weight that only products, convolutions and embeddings read follows its advice, or else `precision`. One that
/// has been rounded already stays as it is. Throws if the program has been reduced to another precision.
Reduced reduce(const Program& source, Precision precision, std::span<const Advice> advice);

}  // namespace stillrun
