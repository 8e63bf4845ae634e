#pragma once

#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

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

}  // namespace stillrun
