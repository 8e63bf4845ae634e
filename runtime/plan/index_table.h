#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <span>

#include "runtime/program/nesting.h"

namespace stillrun {

/// The nesting of tuples, lists and dicts, as one flat table. Ids are in pre-order, and the ids of each entry's
/// children stand side by side.
class IndexTable {
 public:
  using Id = uint32_t;

  enum class Kind : uint8_t { Leaf, Tuple, List, Dict };

  /// Is told of each value with its id, and answers whether to look inside it if it is a container.
  using Visitor = c10::function_ref<bool(Id, const c10::IValue&)>;

  /// Adds a tree and gives its root. Throws if it nests deeper than `kMaxNesting`.
  Id add(const c10::IValue& value, Visitor visit) { return add(value, visit, 0); }

  size_t size() const { return entries_.size(); }
  Kind kind(Id id) const { return entries_.at(id).kind; }
  std::span<const Id> children(Id id) const;

  /// Whether `value` nests as the tree at `id` does. If so, `found[i]` points into it for each id `i` of the tree.
  bool match(Id id, const c10::IValue& value, const c10::IValue** found) const {
    found[id] = &value;
    return entries_[id].kind == Kind::Leaf || match_children(id, value, found);
  }

  /// Builds the container at `id` from `values`, which is indexed by id.
  c10::IValue build(Id id, std::span<const c10::IValue> values) const;

 private:
  struct Entry {
    Kind kind = Kind::Leaf;
    uint32_t first_child = 0, child_count = 0;
    c10::TypePtr type;
    std::vector<c10::IValue> keys;
  };

  Id add(const c10::IValue& value, Visitor visit, int depth);
  bool match_children(Id id, const c10::IValue& value, const c10::IValue** found) const;

  std::vector<Entry> entries_;
  std::vector<Id> children_;
};

/// Equal tags and equal values, bit for bit: 1 is not 1.0, and 0.0 is not -0.0. Other than strings, whatever is held by
/// pointer must be the same object.
bool identical(const c10::IValue& a, const c10::IValue& b);

}  // namespace stillrun
