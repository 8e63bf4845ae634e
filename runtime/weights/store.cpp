#include "runtime/weights/store.h"

#include <ranges>

#include "ops/tensor/decline.h"
#include "ops/tensor/header.h"
#include "runtime/program/nesting.h"
#include "runtime/support/mapping.h"
#include "runtime/weights/sharing.h"

namespace stillrun {
namespace {

/// It asks for a size or the like.
bool only_asks(const ops::Operator& op) {
  return op.reads_no_data && op.schema && op.pure &&
         std::ranges::none_of(op.schema->returns(), [](const c10::Argument& result) {
           return is_mutable(result.type()) && *result.type() != *c10::ListType::ofInts();
         });
}

}  // namespace

void WeightStore::share(const WeightStore& other) {
  for (const auto& [storage, entry] : other.entries_) {
    entries_[storage].weight = entry.weight;
  }
}

c10::Storage WeightStore::add(const c10::Storage& source) {
  if (find(source)) {
    return source;
  }
  std::shared_ptr<Weight> weight = will_pack_ ? find_offered_weight(source) : find_weight_on(source);
  if (!weight) {
    const auto borrower =
        std::make_shared<Weight>(borrow_storage(source.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get(),
                                                source.nbytes(), std::make_shared<c10::Storage>(source)));
    weight = borrowed_.try_emplace(source.unsafeGetStorageImpl(), source, borrower).first->second.second;
  }
  entries_[weight->storage().unsafeGetStorageImpl()].weight = weight;
  return weight->storage();
}

void WeightStore::settle() {
  for (const auto& [storage, entry] : entries_) {
    for (const Placement& part : panels_of(entry.weight->storage())) {
      entry.weight->panels(part);
    }
  }
  for (const auto& entry : borrowed_) {
    const auto& [source, weight] = entry.second;
    weight->stop_borrowing();
    offer_weight(weight, source);
  }
  borrowed_.clear();
}

WeightStore::Entry& WeightStore::entry_of(const at::Tensor& tensor) {
  Entry& entry = entries_[tensor.storage().unsafeGetStorageImpl()];
  entry.weight = entry.weight ? entry.weight : std::make_shared<Weight>(tensor.storage());
  return entry;
}

void WeightStore::add(const Code& code, bool packs) {
  std::unordered_set<const void*> objects;
  for (const Instruction& instruction : code.instructions) {
    ops::Stack constants;
    for (const ValueId id : instruction.inputs) {
      constants.push_back(code.registers[id].constant.value_or(c10::IValue()));
    }
    if (!instruction.attribute.empty() && constants[0].isObject()) {
      // Of the object that an instruction reads from or assigns to, only that attribute is seen.
      add_plain(std::exchange(constants[0], {}).toObjectRef().getAttr(instruction.attribute), /*kept=*/true, objects);
    }
    if (instruction.op && instruction.op->packs) {
      add_call(instruction, constants, packs);
    } else if (!instruction.op || !only_asks(*instruction.op)) {
      std::ranges::for_each(constants, [&](const c10::IValue& value) { add_plain(value, /*kept=*/false, objects); });
    }
  }
  for (auto& [storage, entry] : entries_) {
    has_rounded_weights_ = has_rounded_weights_ || entry.weight->is_rounded();
    if (!aliases_known_ && !entry.kept) {
      entry.is_read_plain = true;
      entry.kept = entry.weight->lease();
    }
  }
}

void WeightStore::add_call(const Instruction& instruction, const ops::Stack& constants, bool packs) {
  const ops::Operator& op = *instruction.op;
  std::unordered_set<const void*> objects;
  for (size_t input = 0; input < constants.size(); ++input) {
    for_each_tensor(constants[input], [&](const at::Tensor& tensor) {
      const c10::ScalarType dtype = tensor.scalar_type();
      const bool is_half = dtype == c10::kBFloat16 || dtype == c10::kHalf;
      const bool is_packable = packs && is_plain(tensor) && (dtype == c10::kFloat || is_half) && tensor.numel() > 0;
      const auto layout =
          is_packable && op.find_panels ? op.find_panels(*op.schema, constants, input, tensor) : std::nullopt;
      if (!layout) {
        return add_plain(tensor, /*kept=*/false, objects);
      }
      Entry& entry = entry_of(tensor);
      const Placement part{tensor.storage_offset(), *layout, dtype};
      const Role role = op.name == c10::aten::embedding              ? Role::Table
                        : op.schema->argumentIndexWithName("groups") ? Role::Filters
                                                                     : Role::Matrix;
      entry.parts[part] = std::max(entry.parts[part], role);
      // An embedding reads rows from either form, so a tied table is held once.
      if (role != Role::Table || is_half || entry.weight->is_rounded()) {
        entry.panels.insert(part);
      }
      (is_half ? has_half_panels_ : has_float_panels_) = true;
    });
  }
}

void WeightStore::add_plain(const c10::IValue& value, bool kept, std::unordered_set<const void*>& objects) {
  if (value.isCapsule() || (value.isTensor() && !value.toTensor().has_storage())) {
    aliases_known_ = false;
  } else if (value.isTensor()) {
    entry_of(value.toTensor()).is_read_plain = true;
    if (kept || !is_plain(value.toTensor())) {
      keep(value);
    }
  } else if (value.isObject() && objects.insert(value.internalToPointer()).second) {
    for (const c10::IValue& slot : value.toObjectRef().slots()) {
      add_plain(slot, /*kept=*/true, objects);  // Plans take what they find in an object as an argument.
    }
  }
  for_each_child(value, [&](const c10::IValue& child) { add_plain(child, kept, objects); });
}

std::shared_ptr<Weight> WeightStore::find(const c10::Storage& storage) const {
  const auto found = entries_.find(storage.unsafeGetStorageImpl());
  return found == entries_.end() ? nullptr : found->second.weight;
}

std::set<Placement> WeightStore::panels_of(const c10::Storage& storage) const {
  const auto found = entries_.find(storage.unsafeGetStorageImpl());
  const bool serve =
      found != entries_.end() && !found->second.is_read_plain && cover(found->second.panels, storage.nbytes());
  return serve ? found->second.panels : std::set<Placement>();
}

std::map<Placement, WeightStore::Role> WeightStore::parts_of(const c10::Storage& storage) const {
  const Entry& entry = entries_.at(storage.unsafeGetStorageImpl());
  const auto parts = std::views::keys(entry.parts);
  const bool serve = !entry.is_read_plain && cover({parts.begin(), parts.end()}, storage.nbytes());
  return serve ? entry.parts : std::map<Placement, Role>();
}

std::vector<std::pair<Placement, WeightStore::Role>> WeightStore::all_parts() const {
  std::vector<std::pair<Placement, Role>> all;
  for (const auto& [storage, entry] : entries_) {
    std::ranges::copy(parts_of(entry.weight->storage()), std::back_inserter(all));
  }
  return all;
}

kernels::Format WeightStore::narrowest_format() const {
  kernels::Format narrowest = kernels::Format::Float32;
  for (const auto& [storage, entry] : entries_) {
    for (const Placement& part : panels_of(entry.weight->storage())) {
      narrowest = std::max(narrowest, entry.weight->encoding_of(part).format);
    }
  }
  return narrowest;
}

void WeightStore::keep(const c10::IValue& value) {
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    const auto found = tensor.has_storage() ? entries_.find(tensor.storage().unsafeGetStorageImpl()) : entries_.end();
    if (found != entries_.end()) {
      const std::scoped_lock lock(mutex_);
      if (!found->second.kept) {
        found->second.kept = found->second.weight->lease();
      }
    }
  });
}

std::vector<Weight::Lease> WeightStore::lease_all() const {
  std::vector<Weight::Lease> leases;
  for (const auto& [storage, entry] : entries_) {
    leases.push_back(entry.weight->lease());
  }
  return leases;
}

std::vector<Weight::Lease> WeightStore::lease(c10::ArrayRef<c10::IValue> values) const {
  std::vector<Weight::Lease> leases;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (const std::shared_ptr<Weight> weight = tensor.has_storage() ? find(tensor.storage()) : nullptr) {
        leases.push_back(weight->lease());
      }
    });
  }
  return leases;
}

void WeightStore::evaluate(const ops::Operator& op, ops::Stack& stack) const {
  const std::vector<Weight::Lease> leases = lease(op.reads_no_data ? c10::ArrayRef<c10::IValue>() : stack);
  ops::decline_if_refused([&] { op.run(stack); });
}

void WeightStore::check_files() const {
  if (Mapping::some_file_is_lost()) [[unlikely]] {
    for (const auto& [storage, entry] : entries_) {
      Mapping::check_not_lost(entry.weight->address());
    }
  }
}

void WeightStore::trim() const {
  for (const auto& [storage, entry] : entries_) {
    entry.weight->trim();
  }
}

size_t WeightStore::bytes() const {
  size_t total = 0;
  for (const auto& [storage, entry] : entries_) {
    total += entry.weight->bytes();
  }
  return total;
}

}  // namespace stillrun
