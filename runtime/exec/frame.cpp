#include "runtime/exec/frame.h"

#include <ATen/record_function.h>

#include "ops/tensor/header.h"
#include "runtime/exec/stopwatch.h"
#include "runtime/exec/versions.h"

namespace stillrun {
namespace {

/// A plan over fewer elements ends within milliseconds, so nothing need interrupt it.
constexpr double kLongPlanElements = 1 << 18;

template <class T>
void grow(std::vector<T>& items, size_t count) {
  if (items.size() < count) {
    items.resize(count);
  }
}

void advance(void** values, const Plan::Loop& loop, int64_t trips) {
  for (const auto& [value, bytes] : loop.steps) {
    values[value] = static_cast<std::byte*>(values[value]) + trips * bytes;
  }
}

/// Such as "stillrun::packed_gemm(linear, relu)".
std::string name_for_profiler(const Plan& plan, uint32_t node) {
  std::vector<std::string_view> names;
  for (const ops::Operator* op : plan.descriptions[node].operators) {
    if (std::ranges::find(names, op->name.toUnqualString()) == names.end()) {
      names.emplace_back(op->name.toUnqualString());
    }
  }
  return c10::str("stillrun::", plan.nodes[node].kernel->name(), "(", c10::Join(", ", names), ")");
}

}  // namespace

Frame::Frame(const Code& code) : is_touched_(code.registers.size()), bindings_(code.end()) {
  for (const Code::Register& value : code.registers) {
    registers_.push_back(value.constant.value_or(c10::IValue()));
  }
}

void Frame::set(ValueId id, c10::IValue value) {
  if (!std::exchange(is_touched_[id], true)) {
    touched_.push_back(id);
  }
  registers_[id] = std::move(value);
}

void Frame::clear() {
  for (const ValueId id : touched_) {
    registers_[id] = c10::IValue();
    is_touched_[id] = false;
  }
  touched_.clear();
  for (; !wasteful_.empty(); wasteful_.pop_back()) {
    wasteful_.back()->wasted_plans = 0;
  }
  stack.clear();
  allocations_.clear();
  items_.clear();
}

Frame::Binding& Frame::binding(Position start) {
  if (!bindings_[start]) {
    bindings_[start] = std::make_unique<Binding>();
  }
  return *bindings_[start];
}

void Frame::count_wasted_plan(Binding& binding) {
  if (binding.wasted_plans++ == 0) {
    wasteful_.push_back(&binding);
  }
}

bool Frame::fits(const Plan& plan, int threads) {
  grow(found_, plan.signature.table.size());
  return plan.signature.matches(registers_.data(), threads, found_.data());
}

void Frame::bind(Binding& binding, std::byte* arena) {
  const Plan& plan = *binding.plan;
  binding.arena = arena;
  binding.values = plan.values;
  for (const Plan::Address& address : plan.in_arena) {
    binding.values[address.value] = arena + address.offset;
  }
  binding.headers.assign(plan.header_count, at::Tensor());
  grow(bases_, plan.arguments.size() + plan.allocations.size());
  grow(numbers_, plan.arguments.size());
  grow(gathered_, std::max(plan.wide_inputs.size(), ProcessedNodeInputs::kInline));
}

void Frame::bind_call(Binding& binding) {
  const Plan& plan = *binding.plan;
  size_t base = 0;
  for (const Argument& argument : plan.arguments) {
    const c10::IValue& value = *found_[argument.id];
    const void* data = &numbers_[base];
    if (!value.isTensor()) {
      numbers_[base] = value.isInt() ? Number{.integer = value.toInt()} : Number{.real = value.toDouble()};
    } else if (argument.written) {
      data = value.toTensor().mutable_data_ptr();
      note_write(value.toTensor());
    } else {
      data = value.toTensor().const_data_ptr();
    }
    bases_[base++] = static_cast<std::byte*>(const_cast<void*>(data));
  }
  for (const size_t bytes : plan.allocations) {
    allocations_.push_back(allocate_storage(bytes));
    bases_[base++] = static_cast<std::byte*>(allocations_.back().mutable_data());
  }
  for (const Plan::Address& address : plan.in_call) {
    binding.values[address.value] = bases_[address.base] + address.offset;
  }
}

/// A steady call takes the form that is not watched, which has no trace of guards, clocks or PyTorch's profiler.
template <bool kWatched>
void Frame::evaluate(Binding& binding, std::byte* arena, std::span<Report::Step> steps, Interrupts& interrupts) {
  const Plan& plan = *binding.plan;
  void** const values = binding.values.data();
  auto loop = plan.loops.begin();
  int64_t trip = 0;
  const bool is_long = plan.elements > kLongPlanElements;
  for (uint32_t index = 0; index < plan.nodes.size(); ++index) {
    if (is_long) {
      interrupts.poll();
    }
    if (kWatched && plan.guarded) {
      open_blocks(arena, plan.blocks, plan.layout, index);
    }
    if (const ProcessedNode& node = plan.nodes[index]; node.kernel) {
      if constexpr (kWatched) {
        RECORD_FUNCTION(name_for_profiler(plan, index), c10::ArrayRef<const c10::IValue>());
        const Stopwatch stopwatch(steps.empty() ? nullptr : &steps[index]);
        node.run(values, gathered_.data(), binding.headers.data());
      } else {
        node.run(values, gathered_.data(), binding.headers.data());
      }
    } else if (index == loop->end) {
      if (++trip < loop->trips) {
        advance(values, *loop, 1);
        index = loop->begin;
        continue;
      }
      advance(values, *loop++, 1 - std::exchange(trip, 0));
    }
    if (kWatched && plan.guarded) {
      close_blocks(arena, plan.blocks, plan.layout, index);
    }
  }
}

void Frame::store_results(const Results& results) {
  using Kind = Results::Item::Kind;
  items_.resize(results.items.size());
  for (const IndexTable::Id id : results.order) {
    const Results::Item& item = results.items[id];
    switch (item.kind) {
      case Kind::Container:
        items_[id] = results.table.build(id, items_);
        break;
      case Kind::Constant:
        items_[id] = item.value;
        break;
      case Kind::Entered:
        items_[id] = *found_[item.index];
        break;
      case Kind::Forwarded:
        items_[id] = registers_[item.index];
        break;
      case Kind::Repeated:
        items_[id] = items_[item.index];
        break;
      case Kind::NewTensor:
        items_[id] = make_header(allocations_[item.index], item.spec, item.offset);
        if (item.sibling != id) {
          share_version(items_[item.sibling].toTensor(), items_[id].toTensor());
        }
        break;
      case Kind::ViewOfEntry: {
        const at::Tensor& base = found_[item.index]->toTensor();
        items_[id] = make_header(base.storage(), item.spec, base.storage_offset() + item.offset);
        share_version(base, items_[id].toTensor());
        break;
      }
    }
  }
  for (const ValueId id : results.dead) {
    registers_[id] = c10::IValue();
  }
  for (const auto& [id, item] : results.registers) {
    set(id, std::move(items_[item]));
  }
  items_.clear();
  allocations_.clear();
}

void Frame::run(Binding& binding, std::span<Report::Step> steps, Interrupts& interrupts) {
  const Plan& plan = *binding.plan;
  if (!plan.nodes.empty() || !plan.allocations.empty()) {
    std::byte* const arena = arena_.realize(plan.layout);
    if (!std::exchange(binding.bound, false) || binding.arena != arena) {
      bind(binding, arena);
    }
    bind_call(binding);
    const bool watched = plan.guarded || !steps.empty() || at::hasCallbacks();
    watched ? evaluate<true>(binding, arena, steps, interrupts) : evaluate<false>(binding, arena, steps, interrupts);
    binding.bound = true;
  }
  store_results(plan.results);
}

}  // namespace stillrun
