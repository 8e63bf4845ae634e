#include "runtime/plan/signature.h"

#include "ops/tensor/header.h"

namespace stillrun {
namespace {

bool has_spec(const at::Tensor& tensor, const TensorSpec& spec) {
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  if (tensor.scalar_type() != spec.dtype || sizes.size() != spec.strides.size()) {
    return false;
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != spec.shape.dims()[i] || strides[i] != spec.strides[i]) {
      return false;
    }
  }
  return true;
}

bool holds(const Signature::Leaf& leaf, const c10::IValue& value) {
  switch (leaf.kind) {
    case Signature::Leaf::Kind::Tensor:
      return is_plannable(value) && has_spec(value.toTensor(), leaf.spec);
    case Signature::Leaf::Kind::Value:
      return identical(leaf.value, value);
    case Signature::Leaf::Kind::Number:
      return leaf.value.isInt() ? value.isInt() : value.isDouble();
    case Signature::Leaf::Kind::Opaque:
      return !value.isNone() && !is_plannable(value);
    case Signature::Leaf::Kind::Long:
      return has_more_items(value, leaf.value.toInt());
  }
  return false;
}

}  // namespace

bool is_plannable(const c10::IValue& value) {
  return value.isTensor() && is_plain(value.toTensor()) && !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

bool Signature::matches(const c10::IValue* registers, int thread_count, const c10::IValue** found) const {
  for (const auto& [source, id] : roots) {
    if (!table.match(id, source.in(registers), found)) {
      return false;
    }
  }
  for (const Leaf& leaf : leaves) {
    if (!holds(leaf, *found[leaf.id])) {
      return false;
    }
  }
  for (const Sharing& pair : sharing) {
    if (share_memory(found[pair.a]->toTensor(), found[pair.b]->toTensor()) != pair.same_storage) {
      return false;
    }
  }
  return threads == thread_count && default_dtype == c10::get_default_dtype_as_scalartype();
}

}  // namespace stillrun
