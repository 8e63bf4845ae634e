#pragma once

// The algebra of strides: those that eager gives a result, and a view's when its memory is rearranged.

#include "ops/tensor/tensor_view.h"

namespace stillrun {

Dims identity_order(int64_t rank);

/// The axes from the largest stride to the smallest.
Dims memory_order(const TensorSpec& spec);

/// A dense tensor whose axes lie in memory in `order`, outermost first.
TensorSpec dense_spec(c10::ScalarType dtype, const Shape& shape, c10::IntArrayRef order);
TensorSpec contiguous_spec(c10::ScalarType dtype, const Shape& shape);

/// Axis 1 innermost, at any rank from 2.
TensorSpec channels_last_spec(c10::ScalarType dtype, const Shape& shape);

/// What `torch.preserve_format` gives a copy.
TensorSpec preserved_spec(const TensorSpec& spec);

/// What TensorIterator gives the result of operands that broadcast to `shape`.
TensorSpec pointwise_spec(c10::ScalarType dtype, const Shape& shape, c10::ArrayRef<TensorSpec> operands);

/// `from` and `to` are two dense views of the same memory, and `view` has the shape of `from`. Gives the view with the
/// shape of `to` that pairs its elements with that memory as `view` did, if strides can.
std::optional<TensorView> reindex(const TensorView& view, const TensorSpec& from, const TensorSpec& to);

/// The dense tensor `home` starts the memory that `view` looks at. Gives the same elements once each of `home`'s
/// has moved to its index in `target`, if strides can.
std::optional<TensorView> relocate(const TensorView& view, const TensorSpec& home, const TensorView& target);

}  // namespace stillrun
