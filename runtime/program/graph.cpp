#include "runtime/program/graph.h"

#include <algorithm>

namespace stillrun {

bool is_mutable(const c10::TypePtr& type) {
  switch (type->kind()) {
    case c10::TypeKind::TensorType:
    case c10::TypeKind::ListType:
    case c10::TypeKind::DictType:
    case c10::TypeKind::ClassType:
    case c10::TypeKind::InterfaceType:
    case c10::TypeKind::AnyType:
      return true;
    default:
      return std::ranges::any_of(type->containedTypes(), is_mutable);
  }
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType || std::ranges::any_of(type->containedTypes(), holds_tensors);
}

void spread(std::vector<bool>& marked, const std::vector<Values>& edges) {
  std::vector<ValueId> pending;
  for (ValueId id = 0; id < marked.size(); ++id) {
    if (marked[id]) {
      pending.push_back(id);
    }
  }
  while (!pending.empty()) {
    const ValueId from = pending.back();
    pending.pop_back();
    for (const ValueId to : edges[from]) {
      if (!marked[to]) {
        marked[to] = true;
        pending.push_back(to);
      }
    }
  }
}

}  // namespace stillrun
