#pragma once

#include <c10/core/ScalarType.h>

#include "ops/tensor/shape.h"

namespace stillrun {

/// All that a plan knows of a tensor.
struct TensorSpec {
  c10::ScalarType dtype = c10::kFloat;
  Shape shape;
  Dims strides;

  int64_t rank() const { return shape.rank(); }
  int64_t numel() const { return shape.numel(); }
  int64_t stride(int64_t axis) const { return strides[shape.axis(axis)]; }
  int64_t element_bytes() const { return static_cast<int64_t>(c10::elementSize(dtype)); }

  /// The bytes from the first element to the end of the last.
  int64_t span_bytes() const;

  bool is_contiguous() const;

  /// The elements fill their span, in some order of the axes.
  bool is_dense() const;

  /// Neighbours along the axis are neighbours in memory.
  bool is_unit(int64_t axis) const { return shape[axis] == 1 || stride(axis) == 1; }

  bool holds_floats(int64_t axes) const { return dtype == c10::kFloat && rank() == axes; }
};

using BufferId = int32_t;
constexpr BufferId kNoBuffer = -1;

/// A tensor that owns nothing: a place in one of a plan's buffers. The default view stands for an absent operand.
struct TensorView : TensorSpec {
  BufferId buffer = kNoBuffer;
  int64_t offset = 0;  ///< In elements.
  int64_t step = 0;    ///< What each trip of the enclosing loop adds to the offset.

  bool present() const { return buffer != kNoBuffer; }
  bool is_absent_or_unit(int64_t axis) const { return !present() || is_unit(axis); }

  /// Declines unless the view broadcasts to `target`.
  TensorView expand(const Shape& target) const;
  TensorView permute(c10::IntArrayRef order) const;
  TensorView transpose(int64_t a, int64_t b) const;
  TensorView narrow(int64_t axis, int64_t start, int64_t length) const;
  TensorView select(int64_t axis, int64_t index) const;

  /// Adds an axis before `axis`, which may be the rank.
  TensorView insert(int64_t axis, int64_t size = 1, int64_t stride = 0) const;

  /// Nothing if the strides cannot express the new shape.
  std::optional<TensorView> reshape(const Shape& target) const;
};

/// Equal shapes, and equal strides wherever the size exceeds 1.
bool same_layout(const TensorSpec& a, const TensorSpec& b);

/// The very same elements at each index.
bool operator==(const TensorView& a, const TensorView& b);

}  // namespace stillrun
