#include "ops/kernels/movement/resampling.h"
#include "ops/kernels/reduction/group_moments.h"
#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

Problem moments(int64_t samples, int64_t channels, int64_t pixels, int64_t groups) {
  const at::Tensor x = random({samples, channels, pixels}, {0, 2, 1}, groups % 2).add_(5);
  const at::Tensor weight = random({channels}), bias = random({channels});
  const GroupMoments work{samples, channels, pixels, x.stride(0), x.stride(2), groups, 1e-3};
  const auto eager = [=] {
    const auto [variance, mean] = at::var_mean(x.reshape({samples, groups, -1}), 2, /*unbiased=*/false);
    const at::Tensor factor = (variance + work.epsilon).rsqrt().repeat_interleave(channels / groups, 1) * weight;
    return Tensors{factor, bias - mean.repeat_interleave(channels / groups, 1) * factor};
  };
  return {.make = [=](Target target) { return make_kernel(work, target); },
          .inputs = {x, weight, bias},
          .outputs = {random({samples, channels}), random({samples, channels})},
          .eager = eager};
}

/// Of axis 1, by one to three random taps for each output.
Problem resampling(int64_t inputs, int64_t outputs, int64_t length, const std::vector<int64_t>& out_layout) {
  const at::Tensor in = random({2, inputs, length}, {}, length % 2), out = random({2, outputs, length}, out_layout, 1);
  const at::Tensor matrix = at::zeros({outputs, inputs});
  Resampling work{dims(out.sizes()), dims(in.strides()), dims(out.strides()), 1};
  for (int64_t output = 0; output < outputs; ++output) {
    for (int64_t tap = 0; tap <= output % 3; ++tap) {
      work.taps.add(inputs - 1 - (output * 5 + tap) % inputs, at::randn({}).item<float>());
      matrix[output][work.taps.sources.back()] += work.taps.weights.back();
    }
    work.taps.end_output();
  }
  return {.make = [=](Target target) { return make_kernel(work, target); },
          .inputs = {in},
          .outputs = {out},
          .eager = [=] { return Tensors{at::matmul(matrix, in)}; }};
}

}  // namespace

void add_image_cases(Cases& cases) {
  for (const auto& sizes : {std::array<int64_t, 4>{1, 1, 2, 1}, {2, 6, 7, 3}, {3, 38, 131, 2}, {1, 48, 20001, 48}}) {
    cases.push_back({c10::str("group_moments/", sizes[1]), [=] { return std::apply(moments, sizes); }});
  }
  for (const int64_t length : {1, 7, 16, 83, 4099}) {
    cases.push_back({c10::str("resampling/", length), [=] { return resampling(9, 61, length, {}); }});
  }
  cases.push_back({"resampling/transposed", [] { return resampling(20, 3, 5, {2, 0, 1}); }});
}

}  // namespace stillrun::kernels::testing
