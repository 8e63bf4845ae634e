#pragma once

#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace stillrun {

/// While it lives, this thread computes no gradients and does not autocast, and new tensors are ordinary ones even
/// if the caller is in inference mode.
class InferenceModes {
 public:
  InferenceModes()
      : state_(c10::AutogradState::get_tls_state()),
        grad_(state_.get_grad_mode()),
        inference_(state_.get_inference_mode()),
        excluded_(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {
    state_.set_grad_mode(false);
    state_.set_inference_mode(false);
  }

  InferenceModes(const InferenceModes&) = delete;
  InferenceModes& operator=(const InferenceModes&) = delete;

  ~InferenceModes() {
    state_.set_grad_mode(grad_);
    state_.set_inference_mode(inference_);
  }

 private:
  c10::AutogradState& state_;
  bool grad_, inference_;
  c10::impl::ExcludeDispatchKeyGuard excluded_;
};

/// Whether the caller wants to see or change each operator: by a dispatch mode, or a transform of `torch.func`.
/// A plan would hide operators from it, and planning would keep what it did to them.
inline bool caller_intercepts_operators() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return (keys.included_.raw_repr() & ~(keys.excluded_ | c10::default_included_set).raw_repr()) != 0;
}

/// `InferenceModes` with nothing of the caller's intercepting. For work on the model itself, such as copying it.
class OwnModes {
 public:
  OwnModes() { c10::impl::TorchDispatchModeTLS::set_state({}); }
  OwnModes(const OwnModes&) = delete;
  OwnModes& operator=(const OwnModes&) = delete;
  ~OwnModes() { c10::impl::TorchDispatchModeTLS::set_state(std::move(callers_)); }

 private:
  c10::impl::TorchDispatchModeTLS callers_ = c10::impl::TorchDispatchModeTLS::get_state();
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
  InferenceModes inference_;
};

}  // namespace stillrun
