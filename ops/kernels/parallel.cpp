#include "ops/kernels/parallel.h"

#include <ATen/Parallel.h>

namespace stillrun::kernels {

void run_tasks(int tasks, c10::function_ref<void(int)> task) {
  at::parallel_for(0, tasks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      task(static_cast<int>(i));
    }
  });
}

}  // namespace stillrun::kernels
