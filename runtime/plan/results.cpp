// How a segment ends: the values that are live then, and the buffers that a call supplies.

#include "ops/tensor/header.h"
#include "runtime/plan/environment.h"

namespace stillrun {

using Item = Results::Item;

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
    const auto& source = std::get<Location>(held);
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

}  // namespace stillrun
