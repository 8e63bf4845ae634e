#include "runtime/plan/index_table.h"

#include <ATen/core/jit_type.h>

#include <bit>

namespace stillrun {
namespace {

using Kind = IndexTable::Kind;

Kind kind_of(const c10::IValue& value) {
  return value.isTuple() ? Kind::Tuple : value.isList() ? Kind::List : value.isGenericDict() ? Kind::Dict : Kind::Leaf;
}

/// What `build` needs to know of a container's type. Null for a tuple with no name.
c10::TypePtr type_of(const c10::IValue& value) {
  if (value.isTuple()) {
    const c10::TupleTypePtr type = value.toTupleRef().type();
    return type->name() ? type : nullptr;
  }
  return value.isList() ? value.toList().elementType() : value.type();
}

}  // namespace

IndexTable::Id IndexTable::add(const c10::IValue& value, Visitor visit, int depth) {
  const auto id = static_cast<Id>(entries_.size());
  entries_.emplace_back();
  if (!visit(id, value) || kind_of(value) == Kind::Leaf) {
    return id;
  }
  TORCH_CHECK_VALUE(depth < kMaxNesting, "stillrun: containers nest more than ", kMaxNesting, " deep");
  c10::SmallVector<Id, 8> children;
  for_each_child(value, [&](const c10::IValue& child) { children.push_back(add(child, visit, depth + 1)); });
  entries_[id] = {kind_of(value), static_cast<uint32_t>(children_.size()), static_cast<uint32_t>(children.size()),
                  type_of(value)};
  children_.insert(children_.end(), children.begin(), children.end());
  if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) {
      entries_[id].keys.push_back(item.key());
    }
  }
  return id;
}

std::span<const IndexTable::Id> IndexTable::children(Id id) const {
  const Entry& entry = entries_.at(id);
  return std::span(children_).subspan(entry.first_child, entry.child_count);
}

bool IndexTable::match_children(Id id, const c10::IValue& value, const c10::IValue** found) const {
  const Entry& entry = entries_[id];
  if (kind_of(value) != entry.kind) {
    return false;
  }
  size_t count = 0;
  bool matches = true;
  for_each_child(value, [&](const c10::IValue& child) {
    matches = matches && count < entry.child_count && match(children_[entry.first_child + count++], child, found);
  });
  if (!matches || count != entry.child_count) {
    return false;
  }
  if (entry.kind == Kind::Dict) {
    count = 0;
    for (const auto& item : value.toGenericDict()) {
      matches = matches && identical(item.key(), entry.keys[count++]);
    }
  }
  return matches;
}

c10::IValue IndexTable::build(Id id, std::span<const c10::IValue> values) const {
  const Entry& entry = entries_.at(id);
  TORCH_CHECK(entry.kind != Kind::Leaf, "stillrun: entry ", id, " is no container");
  if (entry.kind == Kind::Dict) {
    c10::impl::GenericDict dict(entry.type->containedType(0), entry.type->containedType(1));
    for (size_t i = 0; i < entry.keys.size(); ++i) {
      dict.insert(entry.keys[i], values[children(id)[i]]);
    }
    return dict;
  }
  std::vector<c10::IValue> items;
  items.reserve(entry.child_count);
  for (const Id child : children(id)) {
    items.push_back(values[child]);
  }
  if (entry.kind == Kind::Tuple) {
    return entry.type ? c10::ivalue::Tuple::createNamed(std::move(items), entry.type)
                      : c10::ivalue::Tuple::create(std::move(items));
  }
  c10::impl::GenericList list(entry.type);
  list.reserve(items.size());
  for (c10::IValue& item : items) {
    list.push_back(std::move(item));
  }
  return list;
}

bool identical(const c10::IValue& a, const c10::IValue& b) {
  if (a.isInt()) {
    return b.isInt() && a.toInt() == b.toInt();
  }
  if (a.isDouble()) {
    return b.isDouble() && std::bit_cast<uint64_t>(a.toDouble()) == std::bit_cast<uint64_t>(b.toDouble());
  }
  if (a.isString() || a.isDevice()) {
    return a.isString() == b.isString() && a.isDevice() == b.isDevice() && a == b;
  }
  return a.isSameIdentity(b);
}

}  // namespace stillrun
