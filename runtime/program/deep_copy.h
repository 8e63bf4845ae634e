#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <unordered_map>

#include "ops/tensor/header.h"

namespace stillrun {

using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

/// Gives tensors that share storage with each other exactly as the originals do, on what `replace` makes of each
/// storage. `IValue::deepcopy` would part two views of one storage, and change strides.
TensorMap on_new_storage(std::function<c10::Storage(const c10::Storage&)> replace = copy_storage);

/// Copies containers and objects, each once however often it is met, with what `copy_tensor` makes of their tensors.
class DeepCopy {
 public:
  explicit DeepCopy(TensorMap copy_tensor = on_new_storage()) : copy_tensor_(std::move(copy_tensor)) {}

  c10::IValue operator()(const c10::IValue& value);

 private:
  c10::IValue copy(const c10::IValue& value);

  TensorMap copy_tensor_;
  c10::IValue::HashIdentityIValueMap values_;
};

/// Calls `visit` on the value and on all that it holds, in objects too. It enters each container and object once.
void for_each_reachable(const c10::IValue& value, c10::function_ref<void(const c10::IValue&)> visit);

}  // namespace stillrun
