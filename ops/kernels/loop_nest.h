#pragma once

#include <span>

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// Loops, outermost first, that walk several operands together. A kernel simplifies them, takes the innermost for its
/// own code, and counts through the rest.
class LoopNest {
 public:
  struct Loop {
    int64_t size = 1;
    c10::SmallVector<int64_t, 6> strides;  ///< By operand.
  };

  /// Each operand has at least as many strides as there are sizes. Loops of size 1 are left out.
  LoopNest(std::span<const int64_t> sizes, std::span<const int64_t* const> strides);

  /// Orders the loops so that the strides of `operand` fall, and its memory is walked forwards.
  void sort_by(size_t operand);

  /// Joins neighbours that every operand walks as one loop.
  void coalesce();

  /// Removes a loop. With none left, it gives one of size 1 whose strides are 0.
  Loop take_innermost() { return take(loops_.size() - 1); }
  Loop take(size_t index);

  std::span<const Loop> loops() const { return {loops_.data(), loops_.size()}; }

  int64_t iterations() const;

  /// Where `operand` stands at an iteration, in elements.
  int64_t offset(int64_t iteration, size_t operand) const {
    int64_t offset = 0;
    for (size_t i = loops_.size(); iteration != 0;) {
      const Loop& loop = loops_[--i];
      if (iteration < loop.size) {
        return offset + iteration * loop.strides[operand];
      }
      offset += iteration % loop.size * loop.strides[operand];
      iteration /= loop.size;
    }
    return offset;
  }

 private:
  size_t operands_;
  c10::SmallVector<Loop, 3> loops_;
};

}  // namespace stillrun::kernels
