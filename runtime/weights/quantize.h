#pragma once

// Rounds the weights of a program to a lower precision.

#include "ops/kernels/formats/packing.h"
#include "runtime/program/program.h"
#include "runtime/weights/weight.h"

namespace stillrun {

/// What calibration, or a model that came quantised, says of one weight.
struct QuantSpec {
  at::Tensor weight;  ///< On a storage of the program. A spec to stay in float32 holds for the whole storage.
  int64_t column_stride = 0;
  kernels::Recipe recipe;  ///< It is adapted to what the kernels can read.
};

struct QuantizedProgram {
  Program program;
  std::vector<std::shared_ptr<Weight>> weights;  ///< While these last, an engine takes them with no copy.
};

/// Each weight that only products, convolutions and embeddings read follows its spec, or else `precision`. One that
/// has been rounded already stays as it is. Throws if the program has been rounded to another precision.
QuantizedProgram quantize(const Program& source, Precision precision, std::span<const QuantSpec> specs);

}  // namespace stillrun
