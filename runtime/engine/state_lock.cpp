#include "runtime/engine/state_lock.h"

#include <c10/util/Exception.h>

#include <atomic>

namespace stillrun {
namespace {

std::atomic<StateLock::Wait> installed_wait = +[](c10::function_ref<void()> block) { block(); };

}  // namespace

void StateLock::wait_by(Wait wait) {
  installed_wait = wait;
}

std::unique_lock<std::recursive_mutex> StateLock::take() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    installed_wait.load()([&] { lock.lock(); });
  }
  return lock;
}

StateLock::Call::Call(StateLock& state) : state_(state), lock_(state.take()) {
  TORCH_CHECK(!state.in_call_, "stillrun: a model that writes state was called from inside one of its own calls");
  state.in_call_ = true;
}

}  // namespace stillrun
