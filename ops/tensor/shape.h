#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <iosfwd>
#include <optional>

namespace stillrun {

/// Sizes or strides, counted in elements.
using Dims = c10::SmallVector<int64_t, 5>;

/// The sizes of a tensor, inline up to rank 5. None is negative, and their product fits 64 bits, or it declines.
class Shape {
 public:
  Shape() = default;
  Shape(c10::IntArrayRef sizes);                                // NOLINT(google-explicit-constructor)
  Shape(const Dims& sizes) : Shape(c10::IntArrayRef(sizes)) {}  // NOLINT(google-explicit-constructor)
  Shape(std::initializer_list<int64_t> sizes) : Shape(c10::IntArrayRef(sizes)) {}

  int64_t rank() const { return static_cast<int64_t>(sizes_.size()); }
  int64_t numel() const { return numel_; }
  const Dims& dims() const { return sizes_; }

  /// The index of an axis, which counts from the end if negative. Declines if there is none.
  int64_t axis(int64_t index) const { return index >= 0 && index < rank() ? index : wrap(index); }
  int64_t operator[](int64_t index) const { return sizes_[axis(index)]; }

  bool operator==(const Shape& other) const { return sizes_ == other.sizes_; }

 private:
  int64_t wrap(int64_t index) const;

  Dims sizes_;
  int64_t numel_ = 1;
};

/// The shape to which both broadcast, if there is one.
std::optional<Shape> broadcast(const Shape& a, const Shape& b);

std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace stillrun
