#pragma once

#include <ATen/core/ivalue.h>

#include <unordered_map>

namespace stillrun {

/// Copies values so that the copies share storage and identity with each other exactly as the originals do.
/// `IValue::deepcopy` would part two views of one storage, and change strides.
class DeepCopy {
 public:
  c10::IValue operator()(const c10::IValue& value);

 private:
  c10::IValue copy(const c10::IValue& value);
  at::Tensor copy_tensor(const at::Tensor& tensor);

  c10::IValue::HashIdentityIValueMap values_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages_;
};

}  // namespace stillrun
