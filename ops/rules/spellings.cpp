#include "ops/rules/spellings.h"

#include <cmath>

namespace stillrun::ops {
namespace {

using kernels::Typing;
using Value = Formula::Value;

/// `a + sign * alpha * b`.
Value scaled_sum(const Operands& x, size_t a, size_t b, float sign) {
  require(x.call.arguments.size() == 3, kOtherOverload);
  const c10::Scalar alpha = to_real(x.call[2]);
  require(!alpha.isBoolean(), "alpha is a bool");
  for (const size_t i : {a, b}) {
    require(sign > 0 || !(x.call[i].isBool() || (x.call[i].isTensor() && x.call.tensor(i).scalar_type() == c10::kBool)),
            kInvalid);
  }
  return alpha.equal(1) ? x.apply(sign > 0 ? "add" : "sub", {x[a], x[b]})
                        : x.apply("add_scaled", {x[a], x[b], x.formula.constant(sign * to_float(alpha))});
}

Value divide(const Operands& x) {
  require(x.call["rounding_mode"].isNone(), "it has a rounding_mode");
  return x.apply("div", {x[0], x[1]});
}

Value clamp(const Operands& x) {
  if (x.call[1].isNone() || x.call[2].isNone()) {
    return x.call[1].isNone() ? x.apply("clamp_max", {x[0], x[2]}) : x.apply("clamp_min", {x[0], x[1]});
  }
  return x.apply("clamp", {x[0], x[1], x[2]});
}

Value hardtanh(const Operands& x) {
  require(to_real(x.call[1]).toDouble() <= to_real(x.call[2]).toDouble(), "the bounds are out of order");
  return x.apply("hardtanh", {x[0], x[1], x[2]});
}

Value celu(const Operands& x) {
  require(!to_real(x.call[1]).equal(0), kInvalid);
  return x.apply("celu", {x[0], x[1]});
}

Value gelu(const Operands& x) {
  const std::string& approximation = x.call[1].toStringRef();
  require(approximation == "none" || approximation == "tanh", kInvalid);
  return x.apply(approximation == "none" ? "gelu" : "gelu_tanh", {x[0]});
}

Value nan_to_num(const Operands& x) {
  constexpr float kMax = std::numeric_limits<float>::max();
  return x.apply("nan_to_num", {x[0], x.number_or(1, 0), x.number_or(2, kMax), x.number_or(3, -kMax)});
}

Value masked_fill(const Operands& x) {
  require(!x.call[2].isTensor() || x.call.tensor(2).dim() == 0, kInvalid);
  return x.apply("masked_fill", {x[0], x[1], x[2]});
}

/// The exponents that eager also turns into cheaper operators.
Value power(const Operands& x) {
  const double exponent = to_real(x.call[1]).toDouble();
  const Value base = x[0];
  if (exponent == 2 || exponent == 3) {
    const Value square = x.apply("square", {base});
    return exponent == 2 ? square : x.apply("mul", {square, base});
  }
  require(std::abs(exponent) == 0.5 || exponent == -1, "the exponent is none of 2, 3, 0.5, -0.5 and -1");
  return x.apply(exponent == 0.5 ? "sqrt" : exponent == -0.5 ? "rsqrt" : "reciprocal", {base});
}

/// An entry of the table, applied to the arguments as they stand.
Spelling direct(const kernels::ElementwiseOp& op) {
  const auto compute = [&op](const Operands& x) {
    c10::SmallVector<Value, kernels::kMaxArity> values;
    for (size_t i = 0; i < x.call.arguments.size(); ++i) {
      values.push_back(x[i]);
    }
    return x.formula.apply(op, values);
  };
  return {op.typing, compute, op.typing == Typing::Compare && op.arity == 2};
}

}  // namespace

std::unordered_map<std::string, Spelling> spellings() {
  std::unordered_map<std::string, Spelling> all;
  for (const kernels::ElementwiseOp& op : kernels::elementwise_ops()) {
    if (!op.along_rows) {
      all[std::string(op.name)] = direct(op);
    }
  }
  for (const char* name : {"add_scaled", "gelu_tanh", "prelu"}) {  // Not ATen's, or not broadcast as usual.
    all.erase(name);
  }
  all["add"] = {Typing::Same, [](const Operands& x) { return scaled_sum(x, 0, 1, 1); }, true};
  all["sub"] = {Typing::Same, [](const Operands& x) { return scaled_sum(x, 0, 1, -1); }, true};
  all["rsub"] = {Typing::Same, [](const Operands& x) { return scaled_sum(x, 1, 0, -1); }, true};
  all["div"] = {Typing::Float, divide, true};
  all["mul"].promotes = true;
  all["where"].promotes = true;
  all["where"].condition = 0;
  all["masked_fill"] = {Typing::Same, masked_fill, false, 1};
  all["clamp"] = all["clip"] = {Typing::Same, clamp};
  all["hardtanh"].compute = hardtanh;
  all["celu"].compute = celu;
  all["gelu"].compute = gelu;
  all["nan_to_num"].compute = nan_to_num;
  all["pow"] = {Typing::Same, power};
  all["__and__"] = all["bitwise_and"] = all["logical_and"];
  all["__or__"] = all["bitwise_or"] = all["logical_or"];
  all["__xor__"] = all["bitwise_xor"] = all["logical_xor"];
  all["bitwise_not"] = all["logical_not"];
  return all;
}

}  // namespace stillrun::ops
