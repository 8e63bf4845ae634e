#include "ops/aten/emit.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>

#include "ops/steps/aten_call.h"

namespace stillrun::ops {
namespace {

bool is_runtime_number(const at::Tensor& tensor, Builder& builder) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() && !builder.is_constant(tensor);
}

}  // namespace

c10::ScalarType probe_dtype(const AtenOverloads& overloads, Stack arguments, Builder& builder) {
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor() && !(argument.toTensor().dim() == 0 && builder.is_constant(argument.toTensor()))) {
      const at::Tensor& tensor = argument.toTensor();
      require(!is_runtime_number(tensor, builder),
              "a number that only the call knows meets a tensor in a way that no float32 kernel covers");
      argument = at::ones(Dims(tensor.dim(), 1), tensor.scalar_type());
    }
  }
  Stack result = arguments;
  decline_if_refused([&] {
    overloads.functional->callBoxed(result);
    arguments.push_back(result[0]);
    overloads.out->callBoxed(arguments);  // It may be the stricter of the two.
  });
  return result[0].toTensor().scalar_type();
}

TensorView emit_aten(Builder& builder, const AtenOverloads& overloads, Stack arguments, const TensorSpec& result) {
  require(result.numel() > 0, kEmpty);
  Step::Inputs inputs;
  AtenCall::Positions positions;
  for (size_t i = 0; i < arguments.size(); ++i) {
    // A wrapped number stays as it is, since a header would lose what makes it promote weakly.
    if (arguments[i].isTensor() && !arguments[i].toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
      inputs.push_back(builder.read(arguments[i].toTensor()));
      positions.push_back({static_cast<int>(i)});
      arguments[i] = c10::IValue();
    }
  }
  positions.push_back({static_cast<int>(arguments.size())});
  arguments.emplace_back();
  TensorView output = builder.trace.allocate(result);
  builder.emit(AtenCall(overloads.out, std::move(arguments), std::move(positions)), std::move(inputs), output);
  return output;
}

TensorView emit_cast(Builder& builder, const TensorView& source, const TensorSpec& result) {
  static const auto copy =
      std::make_shared<const c10::OperatorHandle>(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", ""));
  require(result.numel() > 0, kEmpty);
  TensorView output = builder.trace.allocate(result);
  builder.emit(AtenCall(copy, {c10::IValue(), c10::IValue(), false}, {{1}, {0}}), {source}, output);
  return output;
}

}  // namespace stillrun::ops
