#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// How many tasks should share `items` independent items that take `cycles` in all, roughly, on one core.
inline int task_count(Target target, int64_t items, double cycles) {
  // A parallel region wakes all threads however few have a task, and its results must then travel between the cores'
  // caches. So it is used if it saves enough, and then by as many as have something to do.
  constexpr double kLeastSaved = 40'000, kLeastPerTask = 2'000;
  const double most = std::min(static_cast<double>(std::min<int64_t>(target.threads, items)), cycles / kLeastPerTask);
  const double least_saved = target.threads <= 4 ? kLeastSaved : kLeastSaved / 2;  // Then its operands travel anyway.
  return most >= 2 && cycles - cycles / most >= least_saved ? static_cast<int>(most) : 1;
}

void run_tasks(int tasks, c10::function_ref<void(int)> task);

/// Gives each task an even share of `items` as `body(task, begin, end)`. Scratch belongs to a task, not to a thread.
template <class Body>
void for_each_task(int tasks, int64_t items, const Body& body) {
  if (tasks == 1) {
    body(0, int64_t{0}, items);
  } else {
    run_tasks(tasks, [&](int task) { body(task, items * task / tasks, items * (task + 1) / tasks); });
  }
}

}  // namespace stillrun::kernels
