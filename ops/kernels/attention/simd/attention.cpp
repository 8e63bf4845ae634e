#include "ops/kernels/attention/attention_loops.h"
#include "ops/kernels/pointwise/simd/op_loop.h"
#include "ops/kernels/simd/fold.h"
#include "ops/kernels/simd/math.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

/// Replaces each score by `adjust(score, key, keys left)` less the greatest of those, and the rest of the row by -inf.
template <class Adjust>
STILLRUN_INLINE void shift_row(float* row, int64_t visible, int64_t stride, Adjust adjust) {
  Vec top = fold<MaxOfNumbers>(
      visible, [=](int64_t key, int64_t count) __attribute__((always_inline)) {
        const Vec score = adjust(load(row + key), key, count);
        store(row + key, count < kLanes ? first_lanes(score, count, splat(-kInfinity)) : score);
        return score;
      });
  top = keep_if(top != -kInfinity, top);
  int64_t key = 0;
  for (; key < visible; key += kLanes) {
    store(row + key, load(row + key) - top);
  }
  for (; key < stride; key += kLanes) {
    store(row + key, splat(-kInfinity));
  }
}

void softmax(const Scores& scores) {
  const Vec scale = splat(scores.scale);
  const int64_t stride = scores.stride;
  for (int64_t query = 0; query < scores.queries; ++query) {
    float* row = scores.data + query * stride;
    const int64_t visible = lesser(scores.keys, scores.visible + query);
    if (scores.mask == nullptr) {
      shift_row(row, visible, stride, [=](Vec score, int64_t, int64_t) { return score * scale; });
    } else {
      const float* mask = scores.mask + query * scores.mask_query_stride;
      shift_row(row, visible, stride, [=, step = scores.mask_key_stride](Vec score, int64_t key, int64_t count) {
        return fma(score, scale, load_strided(mask + key * step, step, count));
      });
    }
  }

  apply_in_place(scores.data, scores.queries * stride, [](Vec x) { return exp_or_zero(x); });

  for (int64_t query = 0; query < scores.queries; ++query) {
    float* row = scores.data + query * stride;
    // The greatest score adds 1 to the total. So this changes only the total of a row of -inf:
    // with 1 it stays zeros, and with 0 it becomes NaN.
    const Vec total = at_least(fold_row<Sum>(row, stride), splat(scores.blind_gives_nan ? 0 : 1));
    map_row(row, row, stride, [share = 1 / total](Vec x) { return x * share; });
  }
}

constexpr AttentionLoops kLoops{softmax};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const AttentionLoops& compiled_loops<AttentionLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
