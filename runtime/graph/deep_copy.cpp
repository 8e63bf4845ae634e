#include "runtime/graph/deep_copy.h"

#include <ATen/core/class_type.h>
#include <c10/core/CPUAllocator.h>

#include "ops/tensor/header.h"

namespace stillrun {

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

at::Tensor DeepCopy::copy_tensor(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu(), "stillrun: the model has a tensor on the device '", tensor.device(),
              "', but models run on the CPU. Move it with .cpu()");
  if (!is_plain(tensor)) {
    return tensor.clone();
  }
  const c10::Storage& source = tensor.storage();
  c10::Storage& storage = storages_[source.unsafeGetStorageImpl()];
  if (!storage) {
    storage =
        c10::Storage(c10::Storage::use_byte_size_t(), source.nbytes(), c10::GetCPUAllocator(), /*resizable=*/true);
    std::copy_n(static_cast<const std::byte*>(source.data()), source.nbytes(),
                static_cast<std::byte*>(storage.mutable_data()));
  }
  at::Tensor result = make_header(storage, spec_of(tensor), tensor.storage_offset());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    result.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return result;
}

c10::IValue DeepCopy::copy(const c10::IValue& value) {
  if (value.isTensor()) {
    return copy_tensor(value.toTensor());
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

}  // namespace stillrun
