#include "ops/kernels/product/dot.h"

#include "ops/kernels/product/simd/finish.h"
#include "ops/kernels/simd/fold.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

STILLRUN_INLINE float dot(const float* a, const float* b, int64_t depth) {
  return fold<Sum>(
      depth, [=](int64_t i, int64_t count)
                 __attribute__((always_inline)) { return load_up_to(a + i, count) * load_up_to(b + i, count); })[0];
}

void dots(const Dots& work) {
  const Finish& finish = *work.finish;
  for (int64_t first = 0; first < work.count; first += kMaxGroup) {
    const int64_t count = lesser(kMaxGroup, work.count - first);
    float results[kMaxGroup];
    for (int64_t j = 0, i = first; j < count; ++j, ++i) {
      float x = dot(work.a.data + i * work.a.stride, work.b.data + i * work.b.stride, work.depth) * finish.alpha;
      if (work.scale.data != nullptr) {
        x *= work.scale.data[i * work.scale.stride];
      }
      if (work.bias.data != nullptr) {
        x += work.bias.data[i * work.bias.stride];
      }
      if (work.addend.data != nullptr) {
        const float term = work.addend.data[i * work.addend.stride];
        x = finish.gates ? x * term : x + finish.beta * term;
      }
      results[j] = finish.clamps ? at_most(at_least(splat(x), splat(finish.low)), splat(finish.high))[0] : x;
    }
    if (finish.activation != nullptr) {
      activate(finish, results, count);
    }
    for (int64_t j = 0; j < count; ++j) {
      work.out.data[(first + j) * work.out.stride] = results[j];
    }
  }
}

constexpr DotLoops kLoops{dots};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const DotLoops& compiled_loops<DotLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
