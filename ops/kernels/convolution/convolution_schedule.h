#pragma once

#include <limits>

#include "ops/kernels/convolution/window_loops.h"
#include "ops/kernels/parallel.h"

// How the product inside a convolution is shared among tasks.
namespace stillrun::kernels {

/// A grid of tasks over the rows of a product and over its blocks of columns.
class TaskGrid {
 public:
  TaskGrid(int tasks, int64_t rows, int64_t blocks, int64_t block_columns) : rows_(rows), blocks_(blocks) {
    // Bringing a float of either operand to a core takes about as long as this many multiplications.
    constexpr int64_t kFetch = 8;
    int64_t least = std::numeric_limits<int64_t>::max();
    for (int across = 1; across <= lesser(tasks, blocks); ++across) {
      const auto down = static_cast<int>(lesser(tasks / across, rows));
      const int64_t height = ceil_div(rows, down), width = ceil_div(blocks, across) * block_columns;
      if (const int64_t cost = height * width + kFetch * (height + width); cost < least) {
        least = cost;
        down_ = down;
        across_ = across;
      }
    }
  }

  int tasks() const { return down_ * across_; }
  int64_t most_rows() const { return ceil_div(rows_, down_); }

  /// Calls `body(task, rows, blocks)` for each task.
  template <class Body>
  void run(const Body& body) const {
    run(rows_, body);
  }

  /// The same for fewer rows.
  template <class Body>
  void run(int64_t rows, const Body& body) const {
    if (tasks() == 1) {
      body(0, Range{0, rows}, Range{0, blocks_});
    } else {
      run_tasks(tasks(), [&](int task) {
        body(task, share(rows, task / across_, down_), share(blocks_, task % across_, across_));
      });
    }
  }

 private:
  static Range share(int64_t count, int part, int parts) { return {count * part / parts, count * (part + 1) / parts}; }

  int64_t rows_, blocks_;
  int down_ = 1, across_ = 1;
};

}  // namespace stillrun::kernels
