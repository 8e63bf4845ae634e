#include "runtime/program/deep_copy.h"

#include <ATen/core/class_type.h>

#include <unordered_set>

#include "runtime/program/nesting.h"

namespace stillrun {

TensorMap on_new_storage(std::function<c10::Storage(const c10::Storage&)> replace) {
  using Storages = std::unordered_map<const c10::StorageImpl*, c10::Storage>;
  return [replace = std::move(replace), storages = Storages()](const at::Tensor& tensor) mutable {
    TORCH_CHECK(tensor.is_cpu(), "stillrun: the model has a tensor on the device '", tensor.device(),
                "', but models run on the CPU. Move it with .cpu()");
    if (!is_plain(tensor)) {
      return tensor.clone();
    }
    c10::Storage& storage = storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) {
      storage = replace(tensor.storage());
    }
    at::Tensor result = make_header(storage, spec_of(tensor), tensor.storage_offset());
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      result.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return result;
  };
}

c10::IValue DeepCopy::operator()(const c10::IValue& value) {
  if (!value.isPtrType()) {
    return value;
  }
  if (const auto known = values_.find(value); known != values_.end()) {
    return known->second;
  }
  c10::IValue result = copy(value);
  return values_[value] = result;
}

c10::IValue DeepCopy::copy(const c10::IValue& value) {
  if (value.isTensor()) {
    return copy_tensor_(value.toTensor());
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> elements;
    for (const c10::IValue& element : value.toTupleRef().elements()) {
      elements.push_back((*this)(element));
    }
    return c10::ivalue::Tuple::createNamed(std::move(elements), value.toTupleRef().type());
  }
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) {
      list.push_back((*this)(element));
    }
    return list;
  }
  if (value.isGenericDict()) {
    const c10::impl::GenericDict source = value.toGenericDict();
    c10::impl::GenericDict dict(source.keyType(), source.valueType());
    for (const auto& item : source) {
      dict.insert((*this)(item.key()), (*this)(item.value()));
    }
    return dict;
  }
  if (value.isCustomClass()) {
    // One that cannot be pickled cannot be copied either, so it stays shared.
    const auto type = value.toObjectRef().type();
    return type->hasMethod("__getstate__") && type->hasMethod("__setstate__") ? value.deepcopy() : value;
  }
  if (value.isObject()) {
    const auto object = value.toObjectRef().copy();
    values_[value] = object;  // An object may hold itself.
    for (size_t slot = 0; slot < object->slots().size(); ++slot) {
      object->setSlot(slot, (*this)(object->getSlot(slot)));
    }
    return object;
  }
  return value;
}

void for_each_reachable(const c10::IValue& value, c10::function_ref<void(const c10::IValue&)> visit) {
  std::unordered_set<const void*> entered;
  const auto walk = [&](const auto& self, const c10::IValue& part) -> void {
    if ((is_container(part) || part.isObject()) && !entered.insert(part.internalToPointer()).second) {
      return;
    }
    visit(part);
    const auto recurse = [&](const c10::IValue& child) { self(self, child); };
    for_each_child(part, recurse);
    if (part.isObject()) {
      std::ranges::for_each(part.toObjectRef().slots(), recurse);
    }
  };
  walk(walk, value);
}

}  // namespace stillrun
