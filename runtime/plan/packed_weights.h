#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <mutex>

#include "ops/kernels/kernel.h"

namespace stillrun {

/// A constant in the form that `kernel` wants.
at::Tensor pack_constant(const kernels::Kernel& kernel, const kernels::Packing& packing, const float* source);

/// A model's packed weights, made on demand and shared by all its plans.
class PackedWeights {
 public:
  at::Tensor get(const kernels::Kernel& kernel, const kernels::Packing& packing, const float* weight);

 private:
  std::mutex mutex_;
  std::map<std::pair<const float*, std::vector<int64_t>>, at::Tensor> packed_;
};

}  // namespace stillrun
