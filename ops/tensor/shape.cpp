#include "ops/tensor/shape.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <ostream>

#include "ops/tensor/decline.h"

namespace stillrun {

Shape::Shape(c10::IntArrayRef sizes) : sizes_(sizes.begin(), sizes.end()) {
  for (const int64_t size : sizes) {
    ops::require(size >= 0, ops::kInvalid);
    ops::require(!c10::mul_overflows(numel_, size, &numel_), ops::kTooLarge);
  }
}

int64_t Shape::wrap(int64_t index) const {
  ops::require(index < 0 && index >= -rank(), "it names a dimension that the tensor does not have");
  return index + rank();
}

std::optional<Shape> broadcast(const Shape& a, const Shape& b) {
  Dims sizes;
  for (int64_t axis = -std::max(a.rank(), b.rank()); axis < 0; ++axis) {
    const int64_t left = -axis <= a.rank() ? a[axis] : 1;
    const int64_t right = -axis <= b.rank() ? b[axis] : 1;
    if (left != right && left != 1 && right != 1) {
      return std::nullopt;
    }
    sizes.push_back(left == 1 ? right : left);
  }
  return Shape(sizes);
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << c10::IntArrayRef(shape.dims());
}

}  // namespace stillrun
