#include "runtime/plan/packed_weights.h"

#include <ATen/ops/empty.h>

namespace stillrun {

at::Tensor pack_constant(const kernels::Kernel& kernel, const kernels::Packing& packing, const float* source) {
  at::Tensor packed = at::empty({static_cast<int64_t>(packing.bytes)}, c10::kByte);
  kernel.pack(source, static_cast<float*>(packed.mutable_data_ptr()));
  return packed;
}

at::Tensor PackedWeights::get(const kernels::Kernel& kernel, const kernels::Packing& packing, const float* weight) {
  const std::scoped_lock lock(mutex_);
  at::Tensor& packed = packed_[{weight, packing.format}];
  if (!packed.defined()) {
    packed = pack_constant(kernel, packing, weight);
  }
  return packed;
}

}  // namespace stillrun
