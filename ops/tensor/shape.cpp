#include "ops/tensor/shape.h"

#include <c10/core/WrapDimMinimal.h>
#include <c10/util/safe_numerics.h>

#include <ostream>

namespace stillrun {

Shape::Shape(c10::IntArrayRef sizes) : sizes_(sizes.begin(), sizes.end()) {
  for (const int64_t size : sizes) {
    TORCH_CHECK(size >= 0, "stillrun: the shape ", sizes, " has a negative size");
    TORCH_CHECK(!c10::mul_overflows(numel_, size, &numel_), "stillrun: the shape ", sizes, " overflows 64 bits");
  }
}

int64_t Shape::wrap(int64_t index) const {
  return c10::maybe_wrap_dim(index, rank(), /*wrap_scalar=*/false);
}

std::optional<Shape> broadcast(const Shape& a, const Shape& b) {
  if (a.rank() < b.rank()) {
    return broadcast(b, a);
  }
  Dims sizes = a.dims();
  for (int64_t i = 0; i < b.rank(); ++i) {
    int64_t& size = sizes[a.rank() - b.rank() + i];
    if (size == 1) {
      size = b[i];
    } else if (b[i] != 1 && b[i] != size) {
      return std::nullopt;
    }
  }
  return Shape(sizes);
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << c10::IntArrayRef(shape.dims());
}

}  // namespace stillrun
