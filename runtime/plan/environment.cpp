#include "runtime/plan/environment.h"

#include "ops/tensor/header.h"

namespace stillrun {
namespace {

using Leaf = Signature::Leaf;
using Item = Results::Item;

/// A signature describes no container with more items, since matching it takes time in proportion to them. On each trip
/// of a loop over that very container, the time would grow with their square.
constexpr int64_t kMaxItems = 2048;
constexpr int64_t kMaxItemsOnEachTrip = 64;

bool is_number(const c10::IValue& value) {
  return value.isInt() || value.isDouble();
}

bool is_container(const c10::IValue& value) {
  return value.isTuple() || value.isList() || value.isGenericDict();
}

const void* identity(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().unsafeGetTensorImpl() : value.internalToPointer();
}

/// Whether a signature can describe the value. Numbers and strings count only if plans are to depend on them.
bool is_describable(const c10::IValue& value, bool steers, bool pins_strings, int depth = 0) {
  if (!is_container(value)) {
    return is_plannable(value) || value.isNone() || value.isBool() || value.isDevice() ||
           (pins_strings && value.isString()) || (steers && is_number(value));
  }
  bool all = depth < kMaxNesting && !(value.isGenericDict() && holds_tensors(value.toGenericDict().keyType()));
  for_each_child(
      value, [&](const c10::IValue& child) { all = all && is_describable(child, steers, pins_strings, depth + 1); });
  return all;
}

}  // namespace

Environment::Slot Environment::slot(ValueId id) const {
  if (const std::optional<c10::IValue>& constant = code_.registers[id].constant) {
    return *constant;
  }
  const auto found = slots_.find(id);
  return found == slots_.end() ? Slot(Source{id}) : found->second;
}

bool Environment::is_unread_tensor(ValueId id) const {
  const Slot held = slot(id);
  return std::holds_alternative<Source>(held) && std::get<Source>(held).in(registers_).isTensor();
}

std::optional<c10::IValue> Environment::read(ValueId id, Numbers numbers) {
  Slot held = slot(id);
  if (const auto* source = std::get_if<Source>(&held)) {
    return enter(*source, code_.registers[id].steers, numbers);
  }
  return std::get<c10::IValue>(std::move(held));
}

c10::IValue Environment::stand_in(IndexTable::Id id, const c10::IValue& value, bool pinned) {
  if (!value.isTensor() && (pinned || !is_number(value))) {
    signature_.leaves.push_back({.id = id, .kind = Leaf::Kind::Value, .value = value});
    return value;
  }
  at::Tensor hollow;
  if (value.isTensor()) {
    signature_.leaves.push_back({id, Leaf::Kind::Tensor, spec_of(value.toTensor())});
    hollow = builder_.argument(signature_.leaves.back().spec, value.toTensor());
  } else {
    signature_.leaves.push_back({.id = id, .kind = Leaf::Kind::Number, .value = value});
    hollow = builder_.argument({value.isInt() ? c10::kLong : c10::kDouble}, at::Tensor());
    hollow.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  arguments_[static_cast<BufferId>(builder_.trace.buffers.size() - 1)] = id;
  return hollow;
}

std::optional<c10::IValue> Environment::enter(const Source& source, bool steers, Numbers numbers) {
  const c10::IValue& value = source.in(registers_);
  const int64_t most_items = runs_on_each_trip ? kMaxItemsOnEachTrip : kMaxItems;
  const bool is_long = has_more_items(value, most_items);
  // A string that a trip reads is often one of a dict's keys, and would need a plan for each.
  const bool known = !is_long && is_describable(value, steers, /*pins_strings=*/!runs_on_each_trip);
  const bool usable = known || (numbers == Numbers::AsTensors && is_number(value));
  const auto key = std::tuple(static_cast<const void*>(source.object.get()), source.index, known);
  if (const auto found = stand_ins_.find(key); usable && found != stand_ins_.end()) {
    return found->second;
  }

  std::vector<c10::IValue> values(signature_.table.size());
  const IndexTable::Id root = signature_.table.add(value, [&](IndexTable::Id id, const c10::IValue& part) {
    values.push_back(usable && !is_container(part) ? stand_in(id, part, known) : c10::IValue());
    return usable;
  });
  signature_.roots.emplace_back(source, root);
  if (!source.object) {
    sources_.push_back(source.index);
  }
  if (!usable) {
    signature_.leaves.push_back(
        {.id = root, .kind = is_long ? Leaf::Kind::Long : Leaf::Kind::Opaque, .value = most_items});
    return std::nullopt;
  }
  for (auto id = static_cast<IndexTable::Id>(values.size()); id-- > root;) {
    if (signature_.table.kind(id) != IndexTable::Kind::Leaf) {
      values[id] = signature_.table.build(id, values);
    }
    if (values[id].isTensor() || is_container(values[id])) {
      entered_[identity(values[id])] = id;
      keep_alive_.push_back(values[id]);
    }
  }
  return stand_ins_[key] = values[root];
}

Item Environment::describe(IndexTable::Id id, const at::Tensor& tensor, Plan& plan, Boundary& boundary) {
  if (!is_plain(tensor)) {
    return {.kind = Item::Kind::Constant, .value = tensor};
  }
  const TensorView view = builder_.settle(tensor);
  ops::Buffer& buffer = builder_.trace.buffer(view);
  if (buffer.kind == ops::Buffer::Kind::Weight) {
    return {.kind = Item::Kind::Constant, .value = builder_.trace.constant(view).value()};
  }
  if (buffer.kind == ops::Buffer::Kind::Argument) {
    return {Item::Kind::ViewOfEntry, arguments_.at(view.buffer), view, view.offset};
  }
  const auto [allocation, added] =
      allocations_.emplace(view.buffer, std::pair(static_cast<uint32_t>(plan.allocations.size()), id));
  if (added) {
    buffer.kind = ops::Buffer::Kind::Result;
    plan.allocations.push_back(buffer.bytes);
    boundary.push_back(view.buffer);
  }
  return {Item::Kind::NewTensor, allocation->second.first, view, view.offset, {}, allocation->second.second};
}

void Environment::add_result(ValueId id, const c10::IValue& value, Plan& plan, Boundary& boundary) {
  Results& results = plan.results;
  const IndexTable::Id root = results.table.add(value, [&](IndexTable::Id item, const c10::IValue& part) {
    if (!part.isTensor() && !is_container(part)) {
      results.items.push_back({.kind = Item::Kind::Constant, .value = part});
    } else if (const auto entry = entered_.find(identity(part)); entry != entered_.end()) {
      results.items.push_back({Item::Kind::Entered, entry->second});
    } else if (const auto [first, added] = described_.emplace(identity(part), item); !added) {
      results.items.push_back({Item::Kind::Repeated, first->second});
    } else {
      results.items.push_back(part.isTensor() ? describe(item, part.toTensor(), plan, boundary) : Item());
    }
    return results.items.back().kind == Item::Kind::Container;
  });
  results.registers.emplace_back(id, root);
}

Boundary Environment::close(Position end, Plan& plan) {
  Results& results = plan.results;
  builder_.current = nullptr;
  std::vector<ValueId> live;
  for (const auto& [id, slot] : slots_) {
    if (code_.is_live(id, end)) {
      live.push_back(id);
    }
  }
  std::ranges::sort(live);

  Boundary allocated;
  for (const ValueId id : live) {
    const Slot& held = slots_.at(id);
    if (const auto* value = std::get_if<c10::IValue>(&held)) {
      add_result(id, *value, plan, allocated);
      continue;
    }
    // An attribute joins the signature, which is how a plan finds it, but with no condition on it.
    const auto& source = std::get<Source>(held);
    const auto leaf = [](IndexTable::Id, const c10::IValue&) { return false; };
    if (source.object) {
      signature_.roots.emplace_back(source, signature_.table.add({}, leaf));
    }
    results.items.push_back(source.object ? Item{Item::Kind::Entered, signature_.roots.back().second}
                                          : Item{Item::Kind::Forwarded, source.index});
    results.registers.emplace_back(id, results.table.add({}, leaf));
  }
  const auto after_children = [&](const auto& self, IndexTable::Id id) -> void {
    for (const IndexTable::Id child : results.table.children(id)) {
      self(self, child);
    }
    results.order.push_back(id);
  };
  for (const auto& [id, root] : results.registers) {
    after_children(after_children, root);
  }
  std::ranges::copy_if(sources_, std::back_inserter(results.dead), [&](ValueId id) { return !code_.is_live(id, end); });

  Boundary boundary;
  for (const auto& [buffer, id] : arguments_) {
    plan.arguments.push_back({id, builder_.trace.buffers[buffer].overwritten});
    boundary.push_back(buffer);
  }
  boundary.insert(boundary.end(), allocated.begin(), allocated.end());
  return boundary;
}

void Environment::record_sharing() {
  for (const auto& [pair, same_storage] : builder_.trace.sharing) {
    signature_.sharing.push_back({arguments_.at(pair.first), arguments_.at(pair.second), same_storage});
  }
}

}  // namespace stillrun
