#pragma once

// Between specs and ATen's tensors.

#include <ATen/core/Tensor.h>

#include "ops/tensor/tensor_view.h"

namespace stillrun {

/// Dense CPU memory read as it stands: not sparse, nested, quantised, conjugated, negated or a Python subclass's.
bool is_plain(const at::Tensor& tensor);

/// Whether their storages overlap, as two that were made of one NumPy array may.
bool share_memory(const at::Tensor& a, const at::Tensor& b);

TensorSpec spec_of(const at::Tensor& tensor);

/// A tensor on `storage`, `offset` elements in.
at::Tensor make_header(c10::Storage storage, const TensorSpec& spec, int64_t offset = 0);

c10::Storage allocate_storage(size_t bytes);
c10::Storage copy_storage(const c10::Storage& storage);

/// On memory that the storage does not own. It holds on to `owner`.
c10::Storage borrow_storage(void* data, size_t bytes, std::shared_ptr<const void> owner = nullptr);

/// A storage of that size with no memory, until `point_at` lends it some.
c10::Storage hollow_storage(int64_t bytes);

/// Makes a header on a hollow storage look at `data`.
void point_at(const at::Tensor& header, void* data);

}  // namespace stillrun
