#pragma once

#include "ops/kernels/product/tile.h"

namespace stillrun::kernels {

/// Every `stride` floats from `data` on.
template <class Float>
struct Strided {
  Float* data = nullptr;
  int64_t stride = 0;
};

/// `out[i] = finish(a[i] . b[i])` for `count` pairs of vectors, each `depth` adjacent floats.
struct Dots {
  int64_t count, depth;
  Strided<const float> a, b;
  Strided<float> out;
  const Finish* finish;
  Strided<const float> scale, bias, addend;  ///< Null if absent.
};

struct DotLoops {
  void (*dots)(const Dots& work);
};

}  // namespace stillrun::kernels
