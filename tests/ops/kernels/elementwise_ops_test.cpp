#include <cfloat>

#include "tests/ops/kernels/program_builder.h"

namespace stillrun::kernels::testing {
namespace {

using T = const at::Tensor&;

struct Reference {
  std::function<at::Tensor(const Tensors&)> eager;
  std::vector<double> scalars;  ///< The operands that follow the tensors.
};

#define REFERENCE(expression, ...)                               \
  Reference {                                                    \
    [](const Tensors& x) -> at::Tensor { return expression; }, { \
      __VA_ARGS__                                                \
    }                                                            \
  }

const std::map<std::string_view, Reference> kReferences{
    {"add", REFERENCE(x[0] + x[1])},
    {"sub", REFERENCE(x[0] - x[1])},
    {"mul", REFERENCE(x[0] * x[1])},
    {"div", REFERENCE(x[0] / x[1])},
    {"add_scaled", REFERENCE(at::add(x[0], x[1], -0.5), -0.5)},
    {"multiply_add", REFERENCE(at::addcmul(x[2], x[0], x[1]))},
    {"addcmul", REFERENCE(at::addcmul(x[0], x[1], x[2], -0.5), -0.5)},
    {"addcdiv", REFERENCE(at::addcdiv(x[0], x[1], x[2], -0.5), -0.5)},
    {"lerp", REFERENCE(at::lerp(x[0], x[1], x[2]))},
    {"neg", REFERENCE(-x[0])},
    {"abs", REFERENCE(x[0].abs())},
    {"sign", REFERENCE(x[0].sign())},
    {"square", REFERENCE(x[0].square())},
    {"reciprocal", REFERENCE(x[0].reciprocal())},
    {"sqrt", REFERENCE(x[0].sqrt())},
    {"rsqrt", REFERENCE(x[0].rsqrt())},
    {"floor", REFERENCE(x[0].floor())},
    {"ceil", REFERENCE(x[0].ceil())},
    {"trunc", REFERENCE(x[0].trunc())},
    {"round", REFERENCE(x[0].round())},
    {"exp", REFERENCE(x[0].exp())},
    {"expm1", REFERENCE(x[0].expm1())},
    {"log", REFERENCE(x[0].log())},
    {"log2", REFERENCE(x[0].log2())},
    {"log1p", REFERENCE(x[0].log1p())},
    {"sin", REFERENCE(x[0].sin())},
    {"cos", REFERENCE(x[0].cos())},
    {"tanh", REFERENCE(x[0].tanh())},
    {"sigmoid", REFERENCE(x[0].sigmoid())},
    {"erf", REFERENCE(x[0].to(at::kDouble).erf())},  // On Arm, ATen's for floats is a rough fit.
    {"relu", REFERENCE(x[0].relu())},
    {"relu6", REFERENCE(at::relu6(x[0]))},
    {"leaky_relu", REFERENCE(at::leaky_relu(x[0], -0.25), -0.25)},
    {"prelu", REFERENCE(at::_prelu_kernel(x[0], x[1]))},
    {"gelu", REFERENCE(at::gelu(x[0]))},
    {"gelu_tanh", REFERENCE(at::gelu(x[0], "tanh"))},
    {"silu", REFERENCE(at::silu(x[0]))},
    {"mish", REFERENCE(at::mish(x[0]))},
    {"hardswish", REFERENCE(at::hardswish(x[0]))},
    {"hardsigmoid", REFERENCE(at::hardsigmoid(x[0]))},
    {"log_sigmoid", REFERENCE(at::log_sigmoid(x[0]))},
    {"elu", REFERENCE(at::elu(x[0], -1.5, 0.5, 2), -1.5, 0.5, 2)},
    {"selu", REFERENCE(at::selu(x[0]))},
    {"celu", REFERENCE(at::celu(x[0], 0.5), 0.5)},
    {"softplus", REFERENCE(at::softplus(x[0], 2, 5), 2, 5)},
    {"threshold", REFERENCE(at::threshold(x[0], 0.5, 7), 0.5, 7)},
    {"hardshrink", REFERENCE(at::hardshrink(x[0], 0.5), 0.5)},
    {"maximum", REFERENCE(at::maximum(x[0], x[1]))},
    {"minimum", REFERENCE(at::minimum(x[0], x[1]))},
    {"clamp_min", REFERENCE(at::clamp_min(x[0], x[1]))},
    {"clamp_max", REFERENCE(at::clamp_max(x[0], x[1]))},
    {"clamp", REFERENCE(at::clamp(x[0], x[1], x[2]))},
    {"hardtanh", REFERENCE(at::hardtanh(x[0], 0, 2), 0, 2)},
    {"nan_to_num", REFERENCE(at::nan_to_num(x[0], 1, 2, 3), 1, 2, 3)},
    {"where", REFERENCE(at::where(x[0] != 0, x[1], x[2]))},
    {"masked_fill", REFERENCE(x[0].masked_fill(x[1] != 0, 7), 7)},
    {"eq", REFERENCE(x[0] == x[1])},
    {"ne", REFERENCE(x[0] != x[1])},
    {"lt", REFERENCE(x[0] < x[1])},
    {"le", REFERENCE(x[0] <= x[1])},
    {"gt", REFERENCE(x[0] > x[1])},
    {"ge", REFERENCE(x[0] >= x[1])},
    {"isnan", REFERENCE(x[0].isnan())},
    {"isinf", REFERENCE(x[0].isinf())},
    {"logical_and", REFERENCE(x[0].logical_and(x[1]))},
    {"logical_or", REFERENCE(x[0].logical_or(x[1]))},
    {"logical_xor", REFERENCE(x[0].logical_xor(x[1]))},
    {"logical_not", REFERENCE(x[0].logical_not())},
};

/// Every combination of special and ordinary values. Those for several operands multiply exactly, fused or not.
Tensors operands_for(size_t count) {
  std::vector<float> values{0, 0.25, 0.5, 1, 2.5, 3, 7, INFINITY, NAN};
  if (count == 1) {
    values.insert(values.end(), {1e-45F, 1e-39F, FLT_MIN, 1e-20F, 1e-7F, 0.49999997F, 0.99999994F, 1.5, 20, 50, 88.5,
                                 89, 100, 200, 8388607.5F, 8388609.0F, 1e10F, 1e30F, FLT_MAX / 2});
  }
  const at::Tensor positive = at::tensor(values);
  Tensors operands = at::meshgrid(Tensors(count, at::cat({positive, -positive})), "ij");
  for (at::Tensor& operand : operands) {
    operand = operand.flatten();
  }
  return operands;
}

at::Tensor agrees(T actual, T expected, double absolute) {
  const at::Tensor opposite_zeros = (actual == 0) & (expected == 0) & (actual.signbit() != expected.signbit());
  return at::isclose(actual, expected, 1e-6, absolute, /*equal_nan=*/true) & ~opposite_zeros;
}

/// ATen's vector loops and its scalar ones differ at times in the sign of a zero, or among denormals.
at::Tensor one_by_one(const Reference& reference, Tensors operands) {
  for (at::Tensor& operand : operands) {
    operand = at::stack({operand, operand}, 1).select(1, 0);  // Only strides are sure to bring on the scalar loop.
  }
  return reference.eager(operands).to(at::kFloat);
}

TEST(ElementwiseOps, EqualEagerOnSpecialValues) {
  for (const ElementwiseOp& op : elementwise_ops()) {
    if (op.along_rows) {
      continue;
    }
    ASSERT_TRUE(kReferences.contains(op.name)) << op.name << " has no reference";
    const Reference& reference = kReferences.at(op.name);
    Tensors operands = operands_for(op.arity - reference.scalars.size());
    const at::Tensor in_vectors = reference.eager(operands).to(at::kFloat),
                     in_scalars = one_by_one(reference, operands);
    for (const double scalar : reference.scalars) {
      operands.push_back(at::scalar_tensor(scalar));
    }
    // Eager's GELU adds 1 to a number near -1, so its error is absolute. Elsewhere one denormal step is allowed.
    const double absolute = op.name.starts_with("gelu") ? 5e-7 : FLT_TRUE_MIN;

    for (const Target target : targets()) {
      const at::Tensor actual = single_op(op.name, operands).run(target);
      const at::Tensor wrong =
          (~(agrees(actual, in_vectors, absolute) | agrees(actual, in_scalars, absolute))).nonzero();
      if (wrong.numel() > 0) {
        const auto i = wrong[0].item<int64_t>();
        ADD_FAILURE() << op.name << ", " << describe(target) << ": " << wrong.numel() << " differ, first at " << i
                      << ", where " << operands[0][i].item<float>() << " gives " << actual[i].item<float>() << ", not "
                      << in_vectors[i].item<float>();
      }
    }
  }
}

TEST(ElementwiseOps, AnUnknownNameThrows) {
  EXPECT_THROW(elementwise_op("frobnicate"), c10::Error);
}

}  // namespace
}  // namespace stillrun::kernels::testing
