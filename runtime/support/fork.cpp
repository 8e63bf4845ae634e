// GNU's OpenMP keeps its worker threads between parallel regions, and a forked child would wait for them for ever.
// So they are ended before each fork. Parent and child both start new ones at their next parallel region.

#include <pthread.h>

#include "runtime/support/workers.h"

namespace {

[[gnu::constructor]] void end_workers_before_each_fork() {
  pthread_atfork(stillrun::end_workers, nullptr, nullptr);
}

}  // namespace
