#include "runtime/support/debugging.h"

#include <atomic>

namespace stillrun {
namespace {

std::atomic<bool> verifies_always = false;

}  // namespace

bool verifies_passes(const Options& options) {
  return options.debug || verifies_always;
}

void verify_every_pass() {
  verifies_always = true;
}

}  // namespace stillrun
