#pragma once

#include "ops/kernels/integers.h"
#include "ops/kernels/kernel.h"
#include "ops/kernels/pointwise/elementwise_loops.h"

namespace stillrun::kernels {

/// The keys or the values of a head. Halves are widened in scratch, as far as they are needed.
class HeadRows {
 public:
  HeadRows(Element element, const Dims& strides, int64_t keys, int64_t depth, Isa isa)
      : widen_(element == Element::Float ? nullptr
                                         : loops_for<ElementwiseLoops>(isa).read[static_cast<size_t>(element)]),
        own_stride_(strides[2]),
        depth_(depth),
        scratch_floats_(widen_ ? round_up(keys * depth, kLineFloats) + kLineFloats : 0) {}

  int64_t scratch_floats() const { return scratch_floats_; }

  /// Of the floats.
  int64_t stride() const { return widen_ ? depth_ : own_stride_; }

  const void* head(const void* all, int64_t offset) const {
    return static_cast<const std::byte*>(all) + offset * (widen_ ? 2 : 4);
  }

  const float* floats(const void* head, const float* scratch) const {
    return widen_ ? scratch : static_cast<const float*>(head);
  }

  void provide(const void* head, int64_t first, int64_t count, float* scratch) const {
    if (widen_) {
      widen_(static_cast<const uint16_t*>(head) + first * own_stride_, {count, depth_, own_stride_, 1},
             scratch + first * depth_);
    }
  }

 private:
  void (*widen_)(const void*, const Patch&, float*);
  int64_t own_stride_, depth_, scratch_floats_;
};

}  // namespace stillrun::kernels
