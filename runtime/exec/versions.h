#pragma once

// Autograd, and the frozen backend, learn of a write to a tensor from its version counter.

#include <ATen/core/Tensor.h>

namespace stillrun {

inline void note_write(const at::Tensor& tensor) {
  if (tensor.defined() && !tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

/// If `view` is a new tensor on the storage of `base`, a write to either counts as one to both.
inline void share_version(const at::Tensor& base, const at::Tensor& view) {
  if (view.defined() && base.defined() && view.use_count() == 1 && view.has_storage() && base.has_storage() &&
      view.is_alias_of(base) && !base.is_inference() && !view.is_inference()) {
    view.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
  }
}

}  // namespace stillrun
