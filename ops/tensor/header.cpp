#include "ops/tensor/header.h"

#include <c10/core/CPUAllocator.h>

namespace stillrun {

bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kHarmless({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                           c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutocastCPU});
  const c10::DispatchKeySet keys = tensor.key_set();
  return (keys | kHarmless) == kHarmless && keys.has_all(c10::DispatchKeySet(c10::DispatchKey::CPU));
}

bool share_memory(const at::Tensor& a, const at::Tensor& b) {
  const auto starts_inside = [](const c10::Storage& inner, const c10::Storage& outer) {
    return reinterpret_cast<uintptr_t>(inner.data()) - reinterpret_cast<uintptr_t>(outer.data()) < outer.nbytes();
  };
  return starts_inside(a.storage(), b.storage()) || starts_inside(b.storage(), a.storage());
}

TensorSpec spec_of(const at::Tensor& tensor) {
  const c10::IntArrayRef strides = tensor.strides();
  return {tensor.scalar_type(), tensor.sizes(), Dims(strides.begin(), strides.end())};
}

at::Tensor make_header(c10::Storage storage, const TensorSpec& spec, int64_t offset) {
  at::Tensor header = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(spec.dtype));
  header.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(spec.shape.dims()),
                                                      c10::IntArrayRef(spec.strides), offset);
  return header;
}

c10::Storage allocate_storage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes), c10::GetCPUAllocator(), /*resizable=*/true};
}

c10::Storage copy_storage(const c10::Storage& storage) {
  c10::Storage copy = allocate_storage(storage.nbytes());
  std::copy_n(static_cast<const std::byte*>(storage.data()), storage.nbytes(),
              static_cast<std::byte*>(copy.mutable_data()));
  return copy;
}

c10::Storage borrow_storage(void* data, size_t bytes, std::shared_ptr<const void> owner) {
  return {c10::Storage::use_byte_size_t(), bytes,
          c10::InefficientStdFunctionContext::makeDataPtr(
              data, [owner = std::move(owner)](void* /*data*/) {}, c10::kCPU)};
}

c10::Storage hollow_storage(int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), c10::DataPtr(nullptr, c10::kCPU)};
}

void point_at(const at::Tensor& header, void* data) {
  header.storage().set_data_ptr_noswap(c10::DataPtr(data, c10::kCPU));
}

}  // namespace stillrun
