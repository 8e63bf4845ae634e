#include "runtime/weights/weight.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include "ops/tensor/header.h"
#include "runtime/pages.h"

namespace stillrun {
namespace {

float* floats_of(const c10::Storage& storage) {
  return static_cast<float*>(storage.mutable_data());
}

std::string_view bytes_of(const c10::Storage& storage) {
  return {static_cast<const char*>(storage.data()), storage.nbytes()};
}

c10::Storage allocate_form(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, allocate_pages(bytes)};
}

c10::Storage packed_part(const Placement& part, const float* plain) {
  c10::Storage packed = allocate_form(part.layout.packed_floats() * sizeof(float));
  pack(part.layout, plain + part.offset, floats_of(packed));
  return packed;
}

}  // namespace

bool cover(const std::set<Placement>& parts, size_t bytes) {
  int64_t reached = 0;
  for (const auto& [offset, layout] : parts) {
    if (offset <= reached && layout.is_dense()) {
      reached = std::max(reached, offset + layout.elements());
    }
  }
  return reached > 0 && reached * sizeof(float) == bytes;
}

Weight::Weight(c10::Storage plain, std::map<Placement, c10::Storage> panels)
    : plain_(std::move(plain)), panels_(std::move(panels)), is_covered_(!panels_.empty()) {}

Weight::Lease Weight::lease() {
  std::unique_lock lock(mutex_);
  plain_floats();
  ++leases_;
  lock.unlock();
  return {this, [self = shared_from_this()](void* /*weight*/) {
            const std::scoped_lock lock(self->mutex_);
            --self->leases_;
            self->drop_plain_if_unneeded();
          }};
}

bool Weight::equals(const c10::Storage& other) const {
  const std::scoped_lock lock(mutex_);
  if (other.nbytes() != plain_.nbytes() || panels_.empty() || plain_.data()) {
    return bytes_of(plain_) == bytes_of(other);
  }
  return std::ranges::all_of(panels_, [&](const auto& held) {
    return packs_to(held.first.layout, static_cast<const float*>(other.data()) + held.first.offset,
                    floats_of(held.second));
  });
}

void Weight::stop_borrowing() {
  const std::scoped_lock lock(mutex_);
  if (plain_.data()) {
    plain_.set_data_ptr_noswap(c10::GetCPUAllocator()->clone(plain_.data(), plain_.nbytes()));
  }
}

c10::Storage Weight::panels(const Placement& part) {
  const std::scoped_lock lock(mutex_);
  if (!panels_.contains(part)) {
    const auto tidy = c10::make_scope_exit([&] { drop_plain_if_unneeded(); });
    panels_.emplace(part, packed_part(part, plain_floats()));
    std::set<Placement> parts;
    std::ranges::for_each(panels_, [&](const auto& held) { parts.insert(held.first); });
    is_covered_ = cover(parts, plain_.nbytes());
  }
  return panels_.at(part);
}

c10::Storage Weight::derived(int64_t offset, const kernels::Kernel& kernel) {
  const kernels::Packing packing = kernel.packing().value();
  const c10::Storage from_panels = packing.panels ? panels({offset, *packing.panels}) : c10::Storage();
  const std::scoped_lock lock(mutex_);
  const auto key = std::pair(offset, packing.derived_format);
  if (!derived_.contains(key)) {
    const auto tidy = c10::make_scope_exit([&] { drop_plain_if_unneeded(); });
    const c10::Storage form = allocate_form(packing.derived_bytes);
    kernel.derive(from_panels ? floats_of(from_panels) : plain_floats() + offset, floats_of(form));
    derived_.emplace(key, form);
  }
  return derived_.at(key);
}

void Weight::trim() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(derived_, [](const auto& entry) { return entry.second.use_count() == 1; });
}

size_t Weight::bytes() const {
  const std::scoped_lock lock(mutex_);
  size_t total = plain_.data() ? plain_.nbytes() : 0;
  const auto add = [&](const auto& entry) { total += entry.second.nbytes(); };
  std::ranges::for_each(panels_, add);
  std::ranges::for_each(derived_, add);
  return total;
}

const float* Weight::plain_floats() {
  if (is_covered_ && !plain_.data()) {
    plain_.set_data_ptr_noswap(c10::GetCPUAllocator()->allocate(plain_.nbytes()));
    for (const auto& [part, packed] : panels_) {
      unpack(part.layout, floats_of(packed), floats_of(plain_) + part.offset);
    }
  }
  return static_cast<const float*>(plain_.data());
}

void Weight::drop_plain_if_unneeded() {
  if (is_covered_ && leases_ == 0) {
    plain_.set_data_ptr_noswap(c10::DataPtr(nullptr, c10::kCPU));
  }
}

}  // namespace stillrun
