#include "ops/kernels/reduction/reduce_loops.h"
#include "ops/kernels/simd/fold.h"
#include "ops/kernels/simd/math.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

template <class Combination>
struct Plain {
  using Combine = Combination;
  static Vec term(Vec x) { return x; }
  static Vec result(Vec total, int64_t /*length*/) { return total; }
};

struct Mean : Plain<Sum> {
  static Vec result(Vec total, int64_t length) { return total / static_cast<float>(length); }
};

struct Norm : Plain<Sum> {
  static Vec term(Vec x) { return x * x; }
  static Vec result(Vec total, int64_t /*length*/) { return sqrt(total); }
};

template <class Kind>
void along(const ReduceRun& run) {
  using Combine = typename Kind::Combine;
  for (int64_t i = 0; i < run.count; ++i) {
    const float* row = run.in + i * run.in_stride;
    const auto strided = [row, stride = run.stride](int64_t j, int64_t count) {
      return Kind::term(load_strided(row + j * stride, stride, count));
    };
    const Vec total = run.stride == 1 ? fold_row<Combine>(row, run.length, [](Vec x) { return Kind::term(x); })
                                      : across_lanes(fold_in_halves<Combine>(0, run.length, strided), Combine{});
    run.out[i * run.out_stride] = Kind::result(total, run.length)[0];
  }
}

/// Folds `length` rows of some vectors, the last of which has `last` lanes or more.
template <class Kind, int Vectors>
void fold_columns(const float* in, int64_t length, int64_t stride, int64_t last, Vec (&result)[Vectors]) {
  const typename Kind::Combine combine;
  Vec totals[Vectors];
  if (length > kLongestChain) {
    Vec upper[Vectors], lower[Vectors];
    fold_columns<Kind>(in, length / 2, stride, last, upper);
    fold_columns<Kind>(in + length / 2 * stride, length - length / 2, stride, last, lower);
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      totals[v] = combine(upper[v], lower[v]);
    }
  } else {
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      totals[v] = splat(combine.kNeutral);
    }
    for (int64_t j = 0; j < length; ++j) {
      STILLRUN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        totals[v] =
            combine(totals[v], Kind::term(load_up_to(in + j * stride + v * kLanes, Vectors == 1 ? last : kLanes)));
      }
    }
  }
  STILLRUN_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    result[v] = totals[v];
  }
}

template <class Kind, int Vectors>
void reduce_columns(const ReduceRun& run, int64_t first) {
  Vec totals[Vectors];
  fold_columns<Kind>(run.in + first, run.length, run.stride, run.count - first, totals);
  for (int v = 0; v < Vectors; ++v, first += kLanes) {
    const Vec result = Kind::result(totals[v], run.length);
    if (run.out_stride == 1) {
      store_up_to(run.out + first, result, run.count - first);
    } else {
      for (int64_t lane = 0; lane < lesser(kLanes, run.count - first); ++lane) {
        run.out[(first + lane) * run.out_stride] = result[lane];
      }
    }
  }
}

template <class Kind>
void across(const ReduceRun& run) {
  constexpr int kVectors = 8;
  int64_t first = 0;
  for (; run.count - first >= kVectors * kLanes; first += kVectors * kLanes) {
    reduce_columns<Kind, kVectors>(run, first);
  }
  for (; first < run.count; first += kLanes) {
    reduce_columns<Kind, 1>(run, first);
  }
}

constexpr ReduceLoops kLoops{
    .along = {along<Plain<Sum>>, along<Mean>, along<Plain<Max>>, along<Plain<Min>>, along<Norm>},
    .across = {across<Plain<Sum>>, across<Mean>, across<Plain<Max>>, across<Plain<Min>>, across<Norm>},
};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const ReduceLoops& compiled_loops<ReduceLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
