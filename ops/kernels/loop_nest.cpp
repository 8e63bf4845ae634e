#include "ops/kernels/loop_nest.h"

#include <algorithm>

namespace stillrun::kernels {

LoopNest::LoopNest(std::span<const int64_t> sizes, std::span<const int64_t* const> strides)
    : operands_(strides.size()) {
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1) {
      Loop& loop = loops_.emplace_back();
      loop.size = sizes[d];
      for (const int64_t* operand : strides) {
        loop.strides.push_back(operand[d]);
      }
    }
  }
}

void LoopNest::sort_by(size_t operand) {
  // An insertion sort is stable, allocates nothing, and has nothing to do for the usual order.
  for (size_t i = 1; i < loops_.size(); ++i) {
    for (size_t j = i; j > 0 && loops_[j - 1].strides[operand] < loops_[j].strides[operand]; --j) {
      std::swap(loops_[j - 1], loops_[j]);
    }
  }
}

void LoopNest::coalesce() {
  for (size_t i = loops_.size(); i-- > 1;) {
    const Loop& outer = loops_[i - 1];
    Loop& inner = loops_[i];
    if (std::ranges::equal(outer.strides, inner.strides, [&](int64_t a, int64_t b) { return a == b * inner.size; })) {
      inner.size *= outer.size;
      loops_.erase(&loops_[i - 1]);
    }
  }
}

LoopNest::Loop LoopNest::take(size_t index) {
  Loop loop;
  if (loops_.empty()) {
    loop.strides.assign(operands_, 0);
  } else {
    loop = std::move(loops_[index]);
    loops_.erase(&loops_[index]);
  }
  return loop;
}

int64_t LoopNest::iterations() const {
  int64_t product = 1;
  for (const Loop& loop : loops_) {
    product *= loop.size;
  }
  return product;
}

}  // namespace stillrun::kernels
