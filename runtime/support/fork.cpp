// GNU's OpenMP keeps its worker threads between parallel regions, and a forked child would wait for them for ever.
// So they are ended before each fork. Parent and child both start new ones at their next parallel region.

#ifdef _OPENMP

#include <omp.h>
#include <pthread.h>

namespace {

[[gnu::constructor]] void end_workers_before_each_fork() {
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}

}  // namespace

#endif
