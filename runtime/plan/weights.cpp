#include "runtime/plan/weights.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <bit>
#include <span>

#include "ops/tensor/header.h"
#include "runtime/graph/nesting.h"

namespace stillrun {
namespace {

// The floats from 1 up to the largest, read as integers, number the elements of a source.
constexpr uint32_t kFirstLabel = std::bit_cast<uint32_t>(1.0F);
constexpr size_t kLabels = std::bit_cast<uint32_t>(std::numeric_limits<float>::infinity()) - kFirstLabel;

/// Undoes `kernel.pack`. Packing a source whose elements are their own labels shows where each one goes.
void unpack(const kernels::Kernel& kernel, const at::Tensor& packed, std::span<float> source) {
  for (uint32_t i = 0; i < source.size(); ++i) {
    source[i] = std::bit_cast<float>(kFirstLabel + i);
  }
  const at::Tensor labels = pack_constant(kernel, source.data());
  const float* label = labels.const_data_ptr<float>();
  const float* value = packed.const_data_ptr<float>();
  for (int64_t i = kernel.packing().value().derived, end = packed.numel(); i < end; ++i) {
    if (label[i] != 0) {
      source[std::bit_cast<uint32_t>(label[i]) - kFirstLabel] = value[i];
    }
  }
}

}  // namespace

at::Tensor pack_constant(const kernels::Kernel& kernel, const float* source) {
  const auto floats = static_cast<int64_t>(kernel.packing().value().bytes / sizeof(float));
  at::Tensor packed = at::detail::empty_cpu({floats}, c10::kFloat);
  std::fill_n(packed.mutable_data_ptr<float>(), floats, 0.0F);
  kernel.pack(source, packed.mutable_data_ptr<float>());
  return packed;
}

void Weights::add(const Code& code) {
  std::unordered_set<const void*> objects;
  for (const Instruction& instruction : code.instructions) {
    // Of the object that an instruction reads from or assigns to, only that attribute is seen.
    const bool names_attribute = !instruction.attribute.empty();
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      if (const std::optional<c10::IValue>& constant = code.registers[instruction.inputs[i]].constant) {
        const bool is_owner = names_attribute && i == 0 && constant->isObject();
        add(is_owner ? constant->toObjectRef().getAttr(instruction.attribute) : *constant, is_owner, objects);
      }
    }
  }
}

void Weights::add(const c10::IValue& value, bool kept, std::unordered_set<const void*>& objects) {
  if (value.isCapsule() || (value.isTensor() && !value.toTensor().has_storage())) {
    aliases_known_ = false;
  } else if (value.isTensor()) {
    Weight& weight = weights_[value.toTensor().storage().unsafeGetStorageImpl()];
    weight.source = value.toTensor().storage();
    weight.kept = weight.kept || kept || !is_plain(value.toTensor());
  } else if (value.isObject() && objects.insert(value.internalToPointer()).second) {
    for (const c10::IValue& slot : value.toObjectRef().slots()) {
      add(slot, /*kept=*/true, objects);  // Plans take what they find in an object as an argument.
    }
  }
  for_each_child(value, [&](const c10::IValue& child) { add(child, kept, objects); });
}

void Weights::keep(const c10::IValue& value) {
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    const auto found = tensor.has_storage() ? weights_.find(tensor.storage().unsafeGetStorageImpl()) : weights_.end();
    if (found != weights_.end()) {
      const std::scoped_lock lock(mutex_);
      restore_source(found->second);
      found->second.kept = true;
    }
  });
}

at::Tensor Weights::packed(const at::Tensor& weight, int64_t offset, bool whole, const kernels::KernelPtr& kernel) {
  const std::scoped_lock lock(mutex_);
  Weight& held = weights_.at(weight.storage().unsafeGetStorageImpl());
  at::Tensor& form = held.forms[{offset, kernel->packing().value().format}];
  if (!form.defined()) {
    restore_source(held);
    form = pack_constant(*kernel, static_cast<const float*>(held.source.data()) + offset);
    if (whole && !held.packer && held.source.nbytes() / sizeof(float) <= kLabels) {
      held.whole = form;
      held.packer = kernel;
    }
    drop_source(held);
  }
  return form;
}

void Weights::with_sources(c10::function_ref<void()> action) {
  const std::scoped_lock lock(mutex_);
  const auto drop_again = c10::make_scope_exit([&] {
    for (auto& [storage, weight] : weights_) {
      drop_source(weight);
    }
  });
  for (auto& [storage, weight] : weights_) {
    restore_source(weight);
  }
  action();
}

size_t Weights::bytes() const {
  const std::scoped_lock lock(mutex_);
  size_t total = 0;
  for (const auto& [storage, weight] : weights_) {
    total += weight.source.data() ? weight.source.nbytes() : 0;
    for (const auto& [format, form] : weight.forms) {
      total += form.defined() ? form.nbytes() : 0;
    }
  }
  return total;
}

void Weights::drop_source(Weight& weight) const {
  if (weight.packer && !weight.kept && aliases_known_) {
    weight.source.set_data_ptr_noswap(c10::DataPtr(nullptr, c10::kCPU));
  }
}

void Weights::restore_source(Weight& weight) {
  if (weight.packer && !weight.source.data()) {
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(weight.source.nbytes());
    unpack(*weight.packer, weight.whole, {static_cast<float*>(memory.get()), weight.source.nbytes() / sizeof(float)});
    weight.source.set_data_ptr_noswap(std::move(memory));
  }
}

}  // namespace stillrun
