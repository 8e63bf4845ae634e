#pragma once

#include "ops/kernels/attention/attention_loops.h"
#include "ops/kernels/integers.h"
#include "ops/kernels/kernel.h"
#include "ops/kernels/pointwise/elementwise_loops.h"

namespace stillrun::kernels {

/// The keys or the values of a head. Halves are widened in scratch, as far as they are needed.
class HeadRows {
 public:
  HeadRows(Element element, const Dims& strides, int64_t depth, Isa isa)
      : widen_(element == Element::Float ? nullptr
                                         : loops_for<ElementwiseLoops>(isa).read[static_cast<size_t>(element)]),
        own_stride_(strides[2]),
        depth_(depth) {}

  int64_t element_bytes() const { return widen_ ? 2 : 4; }
  int64_t scratch_floats(int64_t rows) const { return widen_ ? round_up(rows * depth_, kLineFloats) + kLineFloats : 0; }

  /// Of the floats.
  int64_t stride() const { return widen_ ? depth_ : own_stride_; }

  /// Some rows as floats: where they lie, or in scratch.
  Matrix read(const void* head, KeyRange keys, float* scratch) const {
    const int64_t count = keys.end - keys.begin;
    if (widen_) {
      widen_(row(head, keys.begin), {count, depth_, own_stride_, 1}, scratch);
    }
    return {widen_ ? scratch : reinterpret_cast<const float*>(row(head, keys.begin)), count, depth_, stride(), 1};
  }

  RowsAhead ahead(const void* head, KeyRange keys) const {
    return {row(head, keys.begin), keys.end - keys.begin, own_stride_ * element_bytes(), depth_ * element_bytes()};
  }

 private:
  const char* row(const void* head, int64_t key) const {
    return static_cast<const char*>(head) + key * own_stride_ * element_bytes();
  }

  void (*widen_)(const void*, const Patch&, float*);
  int64_t own_stride_, depth_;
};

}  // namespace stillrun::kernels
