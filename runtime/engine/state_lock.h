#pragma once

#include <c10/util/FunctionRef.h>

#include <mutex>

namespace stillrun {

/// Lets one thread at a time call, or look at, a model that writes state.
class StateLock {
 public:
  /// Python installs one that lets go of the GIL, which the thread whose turn it is may need to finish.
  using Wait = void (*)(c10::function_ref<void()> block);
  static void wait_by(Wait wait);

  /// For looking at the state. The thread whose turn it is gets another at once, as a signal handler needs.
  std::unique_lock<std::recursive_mutex> take();

  /// For a call, which cannot start inside another: that one's plan points into the state.
  class Call {
   public:
    explicit Call(StateLock& state);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { state_.in_call_ = false; }

   private:
    StateLock& state_;
    std::unique_lock<std::recursive_mutex> lock_;
  };

 private:
  std::recursive_mutex mutex_;
  bool in_call_ = false;
};

}  // namespace stillrun
