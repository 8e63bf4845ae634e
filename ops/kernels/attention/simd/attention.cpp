#include "ops/kernels/attention/attention_loops.h"
#include "ops/kernels/simd/fold.h"
#include "ops/kernels/simd/math.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

/// Which of the next keys, of which `count` remain, the flags hide.
STILLRUN_INLINE Ints hidden_by_flags(const Masks& masks, int64_t query, int64_t key, int64_t count) {
  const ByKey<uint8_t>& flags = masks.flags;
  const Ints set =
      load_bytes(flags.data + query * flags.query_stride + key * flags.key_stride, flags.key_stride, count) != 0;
  return set ^ (masks.hiding.when ? 0 : -1);
}

STILLRUN_INLINE Vec added(const Masks& masks, int64_t query, int64_t key, int64_t count) {
  const ByKey<float>& mask = masks.added;
  return load_strided(mask.data + query * mask.query_stride + key * mask.key_stride, mask.key_stride, count);
}

/// Scales and masks the scores of each query. Where one is the greatest so far, the running state shrinks to match.
template <bool kAdds, bool kHides>
void adjust(const Scores& from, const Running& running) {
  const Scores scores = from;
  const Vec scale = splat(scores.scale), fill = splat(scores.masks.hiding.fill);
  for (int64_t query = 0; query < running.queries; ++query) {
    float* row = scores.data + query * scores.stride;
    const int64_t visible = greater(0, lesser(scores.keys, scores.visible + query));
    const Vec top =
        across_lanes(fold_in_chains<MaxOfNumbers>(
                         0, visible,
                         [&](int64_t key, int64_t count) __attribute__((always_inline)) {
                           Vec score = kAdds ? fma(load(row + key), scale, added(scores.masks, query, key, count))
                                             : load(row + key) * scale;
                           if constexpr (kHides) {
                             score = hidden_by_flags(scores.masks, query, key, count) ? fill : score;
                           }
                           store(row + key, count < kLanes ? first_lanes(score, count, splat(-kInfinity)) : score);
                           return score;
                         }),
                     MaxOfNumbers());
    for (int64_t key = round_up(visible, kLanes); key < scores.stride; key += kLanes) {
      store(row + key, splat(-kInfinity));
    }
    if (scores.are_first) {
      running.totals[query] = 0;
      running.tops[query] = top[0];
    } else if (top[0] > running.tops[query]) {
      const Vec share = exp_or_zero(running.tops[query] - top);
      float* sums = running.sums + query * running.sum_stride;
      map_row(sums, sums, running.sum_stride, [=](Vec sum) { return sum * share; });
      running.totals[query] *= share[0];
      running.tops[query] = top[0];
    }
  }
}

void weigh(const Scores& scores, const Running& running) {
  constexpr void (*kAdjust[2][2])(const Scores&, const Running&) = {{adjust<false, false>, adjust<false, true>},
                                                                    {adjust<true, false>, adjust<true, true>}};
  kAdjust[scores.masks.added.data != nullptr][scores.masks.flags.data != nullptr](scores, running);
  const int64_t stride = scores.stride;
  for (int64_t query = 0; query < running.queries; ++query) {
    float* row = scores.data + query * stride;
    const Vec top = splat(running.tops[query] == -kInfinity ? 0 : running.tops[query]);
    const Vec total = fold_in_chains<Sum>(
        0, stride, [=](int64_t key, int64_t) __attribute__((always_inline)) {
          const Vec weight = exp_or_zero(load(row + key) - top);
          store(row + key, weight);
          return weight;
        });
    running.totals[query] += sum_of_lanes(total)[0];
  }
}

void finish(const Running& running, float* out, int64_t out_stride, int64_t columns, bool blind_gives_nan) {
  for (int64_t query = 0; query < running.queries; ++query) {
    const float total = running.totals[query];
    const Vec share = splat(total == 0 && !blind_gives_nan ? 0 : 1 / total);
    map_row(running.sums + query * running.sum_stride, out + query * out_stride, columns,
            [=](Vec sum) { return sum * share; });
  }
}

KeyRange seen_keys(const Masks& masks, int64_t queries, int64_t keys) {
  const bool rows_differ = masks.added.query_stride != 0 || masks.flags.query_stride != 0;
  const auto is_hidden = [&](int64_t key) {
    Ints hidden = ~Ints{};
    for (int64_t query = 0; query < (rows_differ ? queries : 1); ++query) {
      hidden &= masks.flags.data != nullptr ? hidden_by_flags(masks, query, key, keys - key)
                                            : added(masks, query, key, keys - key) <= kHidingAddend;
    }
    return !any(~hidden & (lane_numbers() < static_cast<int32_t>(lesser(keys - key, kLanes))));
  };
  int64_t first = 0, last = (keys - 1) / kLanes * kLanes;
  while (first < last && is_hidden(last)) {
    last -= kLanes;
  }
  while (first < last && is_hidden(first)) {
    first += kLanes;
  }
  return {first, lesser(last + kLanes, keys)};
}

/// Lane `i` is the sum of the lanes of `x[i]`.
template <int Count = kLanes>
STILLRUN_INLINE Vec sum_each(const Vec* x) {
  if constexpr (Count == 1) {
    return *x;
  } else {
    const Vec a = sum_each<Count / 2>(x), b = sum_each<Count / 2>(x + Count / 2);
    return shuffle<every_other<0>>(a, b) + shuffle<every_other<1>>(a, b);
  }
}

void score(const Matrix& queries, const Matrix& keys, const Scores& scores, const RowsAhead (&ahead)[2]) {
  for (int64_t first = 0; first < keys.rows; first += kLanes) {
    const int64_t count = lesser(kLanes, keys.rows - first);
    const float* rows[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      rows[i] = keys.data + (first + lesser(i, count - 1)) * keys.row_stride;
      for (const RowsAhead& rows_ahead : ahead) {
        for (int64_t byte = 0; first + i < rows_ahead.count && byte < rows_ahead.bytes; byte += 64) {
          __builtin_prefetch(rows_ahead.data + (first + i) * rows_ahead.stride + byte, 0, 2);
        }
      }
    }
    for (int64_t query = 0; query < queries.rows; ++query) {
      Vec sums[kLanes] = {};
      for (int64_t k = 0; k < keys.columns; k += kLanes) {
        const Vec q = load_up_to(queries.data + query * queries.row_stride + k, keys.columns - k);
        STILLRUN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          sums[i] = fma(q, load_up_to(rows[i] + k, keys.columns - k), sums[i]);
        }
      }
      store(scores.data + query * scores.stride + first, sum_each(sums));
    }
  }
}

constexpr AttentionLoops kLoops{weigh, finish, seen_keys, score};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const AttentionLoops& compiled_loops<AttentionLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
