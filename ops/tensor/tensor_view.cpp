#include "ops/tensor/tensor_view.h"

#include <ATen/TensorUtils.h>

#include "ops/tensor/decline.h"
#include "ops/tensor/layout.h"

namespace stillrun {

int64_t TensorSpec::span_bytes() const {
  if (numel() == 0) {
    return 0;
  }
  int64_t last = 0;
  for (int64_t i = 0; i < rank(); ++i) {
    last += (shape[i] - 1) * strides[i];
  }
  int64_t bytes = 0;
  ops::require(!c10::mul_overflows(last + 1, element_bytes(), &bytes), ops::kTooLarge);
  return bytes;
}

bool TensorSpec::is_contiguous() const {
  int64_t expected = 1;
  for (int64_t i = rank() - 1; i >= 0; --i) {
    if (shape[i] != 1 && strides[i] != expected) {
      return numel() == 0;
    }
    expected *= shape[i];
  }
  return true;
}

bool TensorSpec::is_dense() const {
  return is_contiguous() || TensorView{*this}.permute(memory_order(*this)).is_contiguous();
}

TensorView TensorView::expand(const Shape& target) const {
  if (shape == target) {
    return *this;
  }
  ops::require(broadcast(shape, target) == target, ops::kInvalid);
  TensorView result{{dtype, target, Dims(target.rank(), 0)}, buffer, offset, step};
  for (int64_t i = 0; i < rank(); ++i) {
    result.strides[target.rank() - rank() + i] = shape[i] == 1 ? 0 : strides[i];
  }
  return result;
}

TensorView TensorView::permute(c10::IntArrayRef order) const {
  TensorView result = *this;
  Dims sizes(rank());
  for (int64_t i = 0; i < rank(); ++i) {
    sizes[i] = shape[order[i]];
    result.strides[i] = strides[order[i]];
  }
  result.shape = sizes;
  return result;
}

TensorView TensorView::transpose(int64_t a, int64_t b) const {
  Dims order = identity_order(rank());
  std::swap(order[shape.axis(a)], order[shape.axis(b)]);
  return permute(order);
}

TensorView TensorView::narrow(int64_t axis, int64_t start, int64_t length) const {
  TensorView result = *this;
  Dims sizes = shape.dims();
  sizes[shape.axis(axis)] = length;
  result.shape = sizes;
  result.offset += start * stride(axis);
  return result;
}

TensorView TensorView::select(int64_t axis, int64_t index) const {
  TensorView result = *this;
  Dims sizes = shape.dims();
  sizes.erase(sizes.begin() + shape.axis(axis));
  result.shape = sizes;
  result.strides.erase(result.strides.begin() + shape.axis(axis));
  result.offset += index * stride(axis);
  return result;
}

TensorView TensorView::insert(int64_t axis, int64_t size, int64_t stride) const {
  TensorView result = *this;
  Dims sizes = shape.dims();
  sizes.insert(sizes.begin() + axis, size);
  result.shape = sizes;
  result.strides.insert(result.strides.begin() + axis, stride);
  return result;
}

std::optional<TensorView> TensorView::reshape(const Shape& target) const {
  if (target.numel() != numel()) {
    return std::nullopt;
  }
  auto reshaped = at::detail::computeStride(shape.dims(), strides, target.dims());
  if (!reshaped) {
    return std::nullopt;
  }
  return TensorView{{dtype, target, std::move(*reshaped)}, buffer, offset, step};
}

bool same_layout(const TensorSpec& a, const TensorSpec& b) {
  if (a.shape != b.shape) {
    return false;
  }
  for (int64_t i = 0; i < a.rank(); ++i) {
    if (a.shape[i] > 1 && a.strides[i] != b.strides[i]) {
      return false;
    }
  }
  return true;
}

bool operator==(const TensorView& a, const TensorView& b) {
  return a.buffer == b.buffer && a.offset == b.offset && a.step == b.step && same_layout(a, b);
}

}  // namespace stillrun
