#include "runtime/weights/weight.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include "ops/tensor/header.h"
#include "runtime/support/pages.h"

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

Panels packed_part(const Placement& part, const kernels::Recipe& recipe, const std::byte* plain) {
  c10::Storage packed = allocate_form(kernels::PanelParts(part.layout, recipe.encoding).floats * sizeof(float));
  pack(part.layout, recipe, part.exact_encoding().format, plain + part.start(), floats_of(packed));
  return {recipe.encoding, std::move(packed)};
}

}  // namespace

kernels::Encoding Placement::exact_encoding() const {
  using enum kernels::Format;
  return {dtype == c10::kBFloat16 ? BFloat16 : dtype == c10::kHalf ? Float16 : Float32};
}

bool cover(const std::set<Placement>& parts, size_t bytes) {
  int64_t reached = 0;
  for (const auto& [offset, layout, dtype] : parts) {
    if (dtype != parts.begin()->dtype) {
      return false;
    }
    if (offset <= reached && layout.is_dense()) {
      reached = std::max(reached, offset + layout.elements());
    }
  }
  return reached > 0 && reached * c10::elementSize(parts.begin()->dtype) == bytes;
}

Weight::Weight(c10::Storage plain, std::map<Placement, Panels> panels)
    : plain_(std::move(plain)),
      panels_(std::move(panels)),
      is_covered_(!panels_.empty()),
      is_rounded_(std::ranges::any_of(
          panels_, [](const auto& held) { return held.second.encoding != held.first.exact_encoding(); })) {}

Weight::Lease Weight::lease() {
  std::unique_lock lock(mutex_);
  plain_bytes();
  ++leases_;
  lock.unlock();
  return {this, [self = shared_from_this()](void* /*weight*/) {
            const std::scoped_lock lock(self->mutex_);
            --self->leases_;
            self->drop_plain_if_unneeded();
          }};
}

std::shared_ptr<Weight> Weight::rounded(const std::map<Placement, kernels::Recipe>& recipes) {
  const Lease held = lease();
  std::map<Placement, Panels> panels;
  for (const auto& [part, recipe] : recipes) {
    panels.emplace(part, packed_part(part, recipe, static_cast<const std::byte*>(plain_.data())));
  }
  return std::make_shared<Weight>(hollow_storage(static_cast<int64_t>(plain_.nbytes())), std::move(panels));
}

kernels::Encoding Weight::encoding_of(const Placement& part) const {
  const std::scoped_lock lock(mutex_);
  const auto held = panels_.find(part);
  return held == panels_.end() ? part.exact_encoding() : held->second.encoding;
}

bool Weight::equals(const c10::Storage& other) const {
  const std::scoped_lock lock(mutex_);
  if (other.nbytes() != plain_.nbytes() || panels_.empty() || plain_.data()) {
    return bytes_of(plain_) == bytes_of(other);
  }
  return std::ranges::all_of(panels_, [&](const auto& held) {
    return packs_to(held.first.layout, held.first.exact_encoding().format,
                    static_cast<const std::byte*>(other.data()) + held.first.start(), floats_of(held.second.bytes));
  });
}

void Weight::stop_borrowing() {
  const std::scoped_lock lock(mutex_);
  if (plain_.data()) {
    plain_.set_data_ptr_noswap(c10::GetCPUAllocator()->clone(plain_.data(), plain_.nbytes()));
  }
}

Panels Weight::panels(const Placement& part) {
  const std::scoped_lock lock(mutex_);
  if (!panels_.contains(part)) {
    const auto tidy = c10::make_scope_exit([&] { drop_plain_if_unneeded(); });
    panels_.emplace(part, packed_part(part, {part.exact_encoding()}, plain_bytes()));
    std::set<Placement> parts;
    std::ranges::for_each(panels_, [&](const auto& held) { parts.insert(held.first); });
    is_covered_ = is_covered_ || cover(parts, plain_.nbytes());
  }
  return panels_.at(part);
}

c10::Storage Weight::derived(int64_t offset, c10::ScalarType dtype, const kernels::Kernel& kernel) {
  const kernels::Packing packing = kernel.packing().value();
  const c10::Storage from_panels = packing.panels ? panels({offset, *packing.panels, dtype}).bytes : c10::Storage();
  const std::scoped_lock lock(mutex_);
  const auto key = std::pair(offset, packing.derived_format);
  if (!derived_.contains(key)) {
    const auto tidy = c10::make_scope_exit([&] { drop_plain_if_unneeded(); });
    const c10::Storage form = allocate_form(packing.derived_bytes);
    kernel.derive(from_panels ? floats_of(from_panels) : reinterpret_cast<const float*>(plain_bytes()) + offset,
                  floats_of(form));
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
  std::ranges::for_each(panels_, [&](const auto& entry) { total += entry.second.bytes.nbytes(); });
  std::ranges::for_each(derived_, [&](const auto& entry) { total += entry.second.nbytes(); });
  return total;
}

const void* Weight::address() const {
  const std::scoped_lock lock(mutex_);
  return is_covered_ ? panels_.begin()->second.bytes.data() : plain_.data();
}

const std::byte* Weight::plain_bytes() {
  if (is_covered_ && !plain_.data()) {
    plain_.set_data_ptr_noswap(c10::GetCPUAllocator()->allocate(plain_.nbytes()));
    for (const auto& [part, packed] : panels_) {
      unpack(part.layout, packed.encoding, floats_of(packed.bytes), part.exact_encoding().format,
             static_cast<std::byte*>(plain_.mutable_data()) + part.start());
    }
  }
  return static_cast<const std::byte*>(plain_.data());
}

void Weight::drop_plain_if_unneeded() {
  if (is_covered_ && leases_ == 0) {
    plain_.set_data_ptr_noswap(c10::DataPtr(nullptr, c10::kCPU));
  }
}

}  // namespace stillrun
