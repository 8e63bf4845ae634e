#include "runtime/plan/environment.h"

#include "ops/tensor/header.h"

namespace stillrun {
namespace {

using Leaf = Signature::Leaf;

/// A signature describes no container with more items, since matching it takes time in proportion to them. On each trip
/// of a loop over that very container, the time would grow with their square.
constexpr int64_t kMaxItems = 2048;
constexpr int64_t kMaxItemsOnEachTrip = 64;

bool is_number(const c10::IValue& value) {
  return value.isInt() || value.isDouble();
}

/// Whether a signature can describe the value. Numbers and strings count only if plans are to depend on them.
bool is_describable(const c10::IValue& value, bool specialized, bool pins_strings, int depth = 0) {
  if (!is_container(value)) {
    return is_plannable(value) || value.isNone() || value.isBool() || value.isDevice() ||
           (pins_strings && value.isString()) || (specialized && is_number(value));
  }
  bool all = depth < kMaxNesting && !(value.isGenericDict() && holds_tensors(value.toGenericDict().keyType()));
  for_each_child(value, [&](const c10::IValue& child) {
    all = all && is_describable(child, specialized, pins_strings, depth + 1);
  });
  return all;
}

}  // namespace

Environment::Environment(const Code& code, const c10::IValue* registers, Signature& signature)
    : code_(code), registers_(registers), signature_(signature) {
  // The bound keeps the time linear for a graph of many short segments.
  slots_.reserve(std::min<size_t>(code.registers.size(), 512));
}

Environment::Slot Environment::slot(ValueId id) const {
  if (const std::optional<c10::IValue>& constant = code_.registers[id].constant) {
    return *constant;
  }
  const auto found = slots_.find(id);
  return found == slots_.end() ? Slot(Location{id}) : found->second;
}

bool Environment::is_unread_tensor(ValueId id) const {
  const Slot held = slot(id);
  return std::holds_alternative<Location>(held) && std::get<Location>(held).in(registers_).isTensor();
}

std::optional<c10::IValue> Environment::read(ValueId id, Numbers numbers) {
  Slot held = slot(id);
  if (const auto* source = std::get_if<Location>(&held)) {
    return enter(*source, code_.registers[id].specialized, numbers);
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

std::optional<c10::IValue> Environment::enter(const Location& source, bool specialized, Numbers numbers) {
  const c10::IValue& value = source.in(registers_);
  const int64_t most_items = runs_on_each_trip ? kMaxItemsOnEachTrip : kMaxItems;
  const bool is_long = has_more_items(value, most_items);
  // A string that a trip reads is often one of a dict's keys, and would need a plan for each.
  const bool known = !is_long && is_describable(value, specialized, /*pins_strings=*/!runs_on_each_trip);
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

void Environment::record_sharing() {
  for (const auto& [pair, same_storage] : builder_.trace.sharing) {
    signature_.sharing.push_back({arguments_.at(pair.first), arguments_.at(pair.second), same_storage});
  }
}

}  // namespace stillrun
