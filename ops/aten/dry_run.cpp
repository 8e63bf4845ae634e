#include "ops/aten/dry_run.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstring>

#include "ops/steps/aten_call.h"

namespace stillrun::ops {
namespace {

/// With its scratch, a step has at most 8 entries in the value table.
constexpr size_t kMostTensors = 7;

/// Replaces each tensor on the stack or in a list there by `replace(tensor, position)`. The lists become new ones.
void replace_tensors(Stack& stack, c10::function_ref<c10::IValue(const at::Tensor&, AtenCall::Position)> replace) {
  for (int argument = 0; argument < std::ssize(stack); ++argument) {
    c10::IValue& value = stack[argument];
    if (value.isTensor()) {
      value = replace(value.toTensor(), {argument});
    } else if (value.isList()) {
      const c10::impl::GenericList list = value.toList().copy();
      for (int item = 0; std::cmp_less(item, list.size()); ++item) {
        if (const c10::IValue& element = value.toListRef()[item]; element.isTensor()) {
          list.set(item, replace(element.toTensor(), {argument, item}));
        }
      }
      value = list;
    }
  }
}

Stack stand_ins(Call& call, bool zeroes_floats) {
  Stack stack = call.arguments;
  replace_tensors(stack, [&](const at::Tensor& tensor, AtenCall::Position position) {
    if (call.builder.is_constant(tensor) && !call.op.access[position.argument].written) {
      return tensor;
    }
    require(!tensor.unsafeGetTensorImpl()->is_wrapped_number(), "an argument is a number that only the call knows");
    const TensorSpec spec = spec_of(tensor);
    const c10::Storage storage = allocate_storage(spec.span_bytes());
    if (spec.numel() > 0 && (zeroes_floats || !tensor.is_floating_point())) {
      std::memset(storage.mutable_data(), 0, storage.nbytes());
    }
    return make_header(storage, spec);
  });
  return stack;
}

Stack run(const Call& call, Stack stack) {
  decline_if_refused([&] { call.op.run(stack); });
  return stack;
}

bool gives_only_tensors(const c10::FunctionSchema& schema) {
  return std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType && !result.alias_info();
  });
}

/// A few overloads of the listed operators have as many results as their data says.
bool shape_depends_on_data(Call& call) {
  const std::string_view name = call.op.name.toUnqualString();
  const auto is_live_mask = [&](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().itemsize() == 1 && !call.builder.is_constant(index.toTensor());
  };
  return (name == "index" && call[1].isList() && std::ranges::any_of(call[1].toListRef(), is_live_mask)) ||
         (name == "repeat_interleave" && call["repeats"].isTensor() && call["output_size"].isNone()) ||
         (name == "one_hot" && call["num_classes"].toInt() < 0);
}

}  // namespace

TensorSpec dry_run_layout(Call& call) {
  const TensorSpec spec = spec_of(run(call, stand_ins(call, /*zeroes_floats=*/false))[0].toTensor());
  require(spec.numel() > 0, kEmpty);
  require(call.op.access[0].written || spec.is_dense(), "its result has gaps in memory");
  return spec;
}

void call_within_plan(Call& call, std::string reason) {
  require(call.op.is_dispatched && call.op.pure && gives_only_tensors(*call.op.schema),
          reason.empty() ? kOtherOverload : reason.c_str());
  require(!shape_depends_on_data(call), "the shape of its result depends on the data");

  Stack arguments = call.arguments;
  Step::Inputs inputs;
  AtenCall::Positions positions;
  replace_tensors(arguments, [&](const at::Tensor& tensor, AtenCall::Position position) -> c10::IValue {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      return tensor;  // A header would lose what makes it promote weakly.
    }
    require(tensor.numel() > 0, kEmpty);
    require(inputs.size() + call.used.size() < kMostTensors, "it has more than seven tensors");
    inputs.push_back(call.builder.read(tensor));
    positions.push_back(position);
    return {};
  });

  Stack given = stand_ins(call, /*zeroes_floats=*/true);
  const Stack results = run(call, given);
  Step::Outputs outputs;
  for (const c10::IValue& result : results) {
    const at::Tensor& tensor = result.toTensor();
    require(is_plain(tensor) && spec_of(tensor).is_dense(), "its result is not dense");
    require(tensor.numel() > 0, kEmpty);
    replace_tensors(given, [&](const at::Tensor& other, AtenCall::Position /*position*/) {
      require(!other.is_alias_of(tensor), "its result shares memory with another tensor");
      return other;
    });
    given.push_back(result);
    outputs.push_back(call.builder.trace.allocate(spec_of(tensor)));
    call.give(outputs.back(), outputs.back());
  }

  const c10::OperatorName& name = call.op.schema->operator_name();
  AtenCall work(std::make_shared<const c10::OperatorHandle>(c10::Dispatcher::singleton().findSchema(name).value()),
                std::move(arguments), std::move(positions));
  work.declined = std::move(reason);
  call.builder.emit(Step(std::move(work), std::move(inputs), std::move(outputs)));
}

}  // namespace stillrun::ops
