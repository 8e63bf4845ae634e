#pragma once

// Walks over the tuples, lists and dicts in a value.

#include <ATen/core/ivalue.h>

namespace stillrun {

/// The deepest that containers may nest in an argument or a result.
constexpr int kMaxNesting = 64;

inline bool is_container(const c10::IValue& value) {
  return value.isTuple() || value.isList() || value.isGenericDict();
}

/// What tells one tensor or container from another.
inline const void* identity(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().unsafeGetTensorImpl() : value.internalToPointer();
}

/// Calls `visit` on each element of a tuple or a list, or each value of a dict.
template <class Visit>
void for_each_child(const c10::IValue& value, const Visit& visit) {
  if (value.isTuple()) {
    for (const c10::IValue& child : value.toTupleRef().elements()) {
      visit(child);
    }
  } else if (value.isList()) {
    for (const c10::IValue& child : value.toListRef()) {
      visit(child);
    }
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) {
      visit(item.value());
    }
  }
}

/// Whether a container holds more than `limit` items, nested ones included. It looks at no more than that.
bool has_more_items(const c10::IValue& value, int64_t limit);

/// At any depth. It does not look inside objects.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  }
  for_each_child(value, [&](const c10::IValue& child) { for_each_tensor(child, visit); });
}

inline bool has_empty_tensor(c10::ArrayRef<c10::IValue> values) {
  bool found = false;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { found = found || tensor.numel() == 0; });
  }
  return found;
}

}  // namespace stillrun
