#include "ops/kernels/convolution/winograd_filters.h"

#include <array>

namespace stillrun::kernels {
namespace {

// Filters are taken several at a time, so that the compiler can use vectors.
constexpr int kFilters = 8;

using TapWeights = std::array<double, 3>;

/// A filter is a polynomial. At a finite point it is evaluated and divided by that point's Lagrange denominator.
TapWeights tap_weights(const WinogradForm& form, int index) {
  const int finite = form.tile + 1;
  if (index == finite) {
    return {0, 0, 1};
  }
  const double point = form.finite_points[index];
  double denominator = 1;
  for (int other = 0; other < finite; ++other) {
    denominator *= other == index ? 1 : point - form.finite_points[other];
  }
  return {1 / denominator, point / denominator, point * point / denominator};
}

template <class From, class To>
void weigh(TapWeights weights, const From* taps, int64_t tap_stride, To* to) {
  for (int i = 0; i < kFilters; ++i) {
    to[i] = static_cast<To>(weights[0] * taps[i] + weights[1] * taps[tap_stride + i] +
                            weights[2] * taps[2 * tap_stride + i]);
  }
}

}  // namespace

void transform_filters(const WinogradForm& form, const float* taps, int64_t count, float* to, int64_t point_stride) {
  const int patch = form.tile + 2;
  std::array<TapWeights, kMaxWinogradPatch> weights{};
  for (int point = 0; point < patch; ++point) {
    weights[point] = tap_weights(form, point);
  }
  for (int y = 0; y < patch; ++y) {
    for (int64_t first = 0; first < count; first += kFilters) {
      std::array<double, 3 * kFilters> row;
      for (int64_t x = 0; x < 3; ++x) {
        weigh(weights[y], taps + x * count + first, 3 * count, row.data() + x * kFilters);
      }
      for (int x = 0; x < patch; ++x) {
        weigh(weights[x], row.data(), kFilters, to + (y * patch + x) * point_stride + first);
      }
    }
  }
}

}  // namespace stillrun::kernels
