#pragma once

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// Each output element reduces `length` float32 inputs that lie `stride` apart. No size is 0, and NaN wins Max and Min.
struct Reduce {
  enum class Kind : uint8_t { Sum, Mean, Max, Min, Norm };

  Kind kind = Kind::Sum;
  Dims sizes;  ///< Of the output: any rank.
  Dims in_strides, out_strides;
  int64_t length = 0, stride = 0;
};

KernelPtr make_kernel(const Reduce& work, Target target);

}  // namespace stillrun::kernels
