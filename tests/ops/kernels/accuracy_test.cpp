#include "tests/ops/kernels/program_builder.h"

namespace stillrun::kernels::testing {
namespace {

using T = const at::Tensor&;

struct Bound {
  const char* op;
  at::Tensor (*exact)(T);
  double ulps;
  double lowest = -INFINITY;  ///< Below this, eager's formula overflows to a result of 0, and so does ours.
};

const Bound kBounds[] = {
    {"exp", at::exp, 3},
    {"expm1", at::expm1, 2},
    {"log", at::log, 2},
    {"log2", at::log2, 3},
    {"log1p", at::log1p, 2},
    {"tanh", at::tanh, 3},
    {"erf", at::erf, 3},
    {"sin", at::sin, 2},
    {"cos", at::cos, 2},
    {"sigmoid", at::sigmoid, 4, -88.7},
    {"silu", at::silu, 4, -88.7},
    {"mish", at::mish, 6, -87},
    {"log_sigmoid", at::log_sigmoid, 4},
};

/// A sample of the floats of every exponent and both signs, and a denser one where the functions bend.
at::Tensor arguments() {
  const at::Tensor positive = at::arange(1, 0x7f800000, 8191, at::kInt).view(at::kFloat);
  return at::cat({positive, -positive, at::linspace(-10, 10, 300'001), at::linspace(-105, 89, 100'001)});
}

/// Infinite results must be the rounded exact ones, and NaN must meet NaN.
double worst_ulps(T actual, T exact) {
  const at::Tensor rounded = exact.to(at::kFloat);
  const at::Tensor ulp = (exact.abs().log2().floor().clamp_min(-126) - 23).exp2();
  const at::Tensor error = ((actual - exact).abs() / ulp).nan_to_num(INFINITY, INFINITY);
  return error.masked_fill((actual == rounded) | (actual.isnan() & exact.isnan()), 0).max().item<double>();
}

TEST(Accuracy, TranscendentalsStayWithinTheirBoundInUlp) {
  const at::Tensor all = arguments();
  for (const Bound& bound : kBounds) {
    const at::Tensor x = all.clamp_min(bound.lowest), exact = bound.exact(x.to(at::kDouble));
    for (const Target target : targets()) {
      const double ulps = worst_ulps(single_op(bound.op, {x}).run(target), exact);
      EXPECT_LE(ulps, bound.ulps) << bound.op << ", " << describe(target);
      RecordProperty(c10::str(bound.op, "_", name(target.isa)), c10::str(ulps));
    }
  }
}

TEST(Accuracy, GeluIsWithinTwoEpsilonsOfItsArgument) {
  const at::Tensor x = arguments();
  for (const auto& [op, approximation] : {std::pair{"gelu", "none"}, {"gelu_tanh", "tanh"}}) {
    const at::Tensor exact = at::gelu(x.to(at::kDouble), approximation);
    for (const Target target : targets()) {
      const at::Tensor error = (single_op(op, {x}).run(target) - exact).abs() / x.abs().clamp_min(0x1p-126);
      EXPECT_LE(error.max().item<double>(), 2 * 0x1p-23) << op << ", " << describe(target);
    }
  }
}

}  // namespace
}  // namespace stillrun::kernels::testing
