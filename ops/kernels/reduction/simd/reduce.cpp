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

/// The first pass finds the block's mean, and the second, from the cache, the spread around that.
void add_moments(const MomentBlock& block) {
  for (int64_t channel = 0; channel < block.channels; channel += kLanes) {
    const int64_t lanes = lesser(kLanes, block.channels - channel);
    const auto for_each_pixel = [&](auto body) __attribute__((always_inline)) {
      const float* pixel = block.pixels + channel;
      int64_t left = block.count;
      for (; left >= 4; left -= 4) {
        STILLRUN_UNROLL
        for (int chain = 0; chain < 4; ++chain, pixel += block.stride) {
          body(chain, load_up_to(pixel, lanes));
        }
      }
      for (; left > 0; --left, pixel += block.stride) {
        body(0, load_up_to(pixel, lanes));
      }
    };
    const auto total = [](const Vec(&chains)[4]) { return (chains[0] + chains[1]) + (chains[2] + chains[3]); };
    Vec rough[4] = {}, sums[4] = {}, squares[4] = {};
    for_each_pixel([&](int chain, Vec x) { rough[chain] += x; });
    const Vec mean = total(rough) / static_cast<float>(block.count);
    for_each_pixel([&](int chain, Vec x) {
      sums[chain] += x - mean;
      squares[chain] = fma(x - mean, x - mean, squares[chain]);
    });
    const Vec sum = total(sums), square = total(squares);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      add_to(block.moments[channel + lane], {sum[lane], square[lane]}, block.count,
             static_cast<double>(mean[lane]) - block.origins[channel + lane]);
    }
  }
}

constexpr ReduceLoops kLoops{
    .add_moments = add_moments,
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
