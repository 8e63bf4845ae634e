#include "ops/lowering/call.h"

#include <ATen/ops/full.h>

#include <cmath>

namespace stillrun::ops {

const at::Tensor& Call::tensor(size_t index) const {
  require(index < arguments.size() && arguments[index].isTensor(), kOtherOverload);
  return arguments[index].toTensor();
}

const c10::IValue& Call::operator[](std::string_view name) const {
  static const c10::IValue none;
  const std::optional<int> index = op.schema->argumentIndexWithName(name);
  return index ? arguments[*index] : none;
}

TensorView Call::floats(const c10::IValue& value) const {
  require(value.isTensor() && value.toTensor().scalar_type() == c10::kFloat, kNotFloat32);
  require(value.toTensor().numel() > 0, kEmpty);
  return builder.read(value.toTensor());
}

TensorView Call::weight(const c10::IValue& value) const {
  const bool is_half = is_widened && value.isTensor() && c10::isReducedFloatingType(value.toTensor().scalar_type());
  return is_half ? builder.read(value.toTensor()) : floats(value);
}

TensorView Call::per_channel(const c10::IValue& value, int64_t channels) const {
  if (value.isNone()) {
    return {};
  }
  const TensorView view = floats(value);
  require(view.shape == Shape{channels}, "a parameter is not a vector with one value for each channel");
  return builder.unit_along(view, 0);
}

void Call::replay() {
  results = arguments;
  decline_if_refused([&] { op.run(results); });
}

void Call::give_in_place(const TensorView& value) {
  const at::Tensor& self = tensor(0);
  const TensorSpec spec = spec_of(self);
  require(value.shape == spec.shape, kInvalid);
  require(value.dtype == spec.dtype, "it writes its result to a tensor of another dtype");

  int64_t reach = 0;
  const Dims order = memory_order(spec);
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    require(spec.shape[*axis] == 1 || spec.strides[*axis] > reach,
            "it writes to a tensor whose elements may overlap each other");
    reach += (spec.shape[*axis] - 1) * spec.strides[*axis];
  }

  const TensorView target = builder.read(self);
  Stack others;
  for (const c10::IValue& argument : c10::ArrayRef(arguments).slice(1)) {
    std::ranges::copy(argument.isList() ? argument.toListRef() : c10::ArrayRef(argument), std::back_inserter(others));
  }
  for (const c10::IValue& argument : others) {
    if (argument.isTensor()) {
      const TensorView source = builder.read(argument.toTensor());
      const auto before = [](const TensorView& a, const TensorView& b) {
        return a.buffer == b.buffer && a.step == b.step && (b.offset - a.offset) * a.element_bytes() >= a.span_bytes();
      };
      require(source == target || before(source, target) || before(target, source) ||
                  !builder.trace.shares_storage(source.buffer, target.buffer),
              "it writes to a tensor that may overlap another of its arguments");
    }
  }
  builder.assign(self, value);
  give(self);
}

c10::Scalar to_real(const c10::IValue& value) {
  require(value.isScalar() && !value.isComplexDouble(), "an argument is not a real number");
  return value.toScalar();
}

at::Tensor to_tensor(const c10::Scalar& number, c10::ScalarType dtype) {
  at::Tensor tensor;
  // A fill of just one element would let a half-precision number overflow.
  decline_if_refused([&] { tensor = at::full({2}, number, dtype).select(0, 0); });
  return tensor;
}

float to_float(const c10::Scalar& number) {
  require(!number.isComplex(), "a number is complex");
  const double value = number.toDouble();
  require(!std::isfinite(value) || std::abs(value) <= std::numeric_limits<float>::max(),
          "a number is too large for float32");
  return number.isIntegral(/*includeBool=*/false) ? static_cast<float>(number.toLong()) : static_cast<float>(value);
}

}  // namespace stillrun::ops
