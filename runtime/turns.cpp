#include "runtime/turns.h"

#include <c10/util/Exception.h>

#include <atomic>

namespace stillrun {
namespace {

std::atomic<Turns::Wait> installed_wait = +[](c10::function_ref<void()> block) { block(); };

}  // namespace

void Turns::wait_by(Wait wait) {
  installed_wait = wait;
}

std::unique_lock<std::recursive_mutex> Turns::take() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    installed_wait.load()([&] { lock.lock(); });
  }
  return lock;
}

Turns::Call::Call(Turns& turns) : turns_(turns), lock_(turns.take()) {
  TORCH_CHECK(!turns.in_call_, "stillrun: a model that writes state was called from inside one of its own calls");
  turns.in_call_ = true;
}

}  // namespace stillrun
