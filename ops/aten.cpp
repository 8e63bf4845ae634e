#include "ops/aten.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>

#include <mutex>

#include "ops/steps/aten_call.h"

namespace stillrun::ops {
namespace {

using Handle = std::shared_ptr<const c10::OperatorHandle>;

/// ATen's overloads by qualified name.
const std::unordered_map<std::string, std::vector<Handle>>& aten_overloads() {
  static const auto all = [] {
    std::unordered_map<std::string, std::vector<Handle>> result;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      if (auto op = name.name.starts_with("aten::") ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt) {
        result[name.name].push_back(std::make_shared<const c10::OperatorHandle>(*op));
      }
    }
    return result;
  }();
  return all;
}

bool writes_one_out(const c10::FunctionSchema& schema) {
  return schema.returns().size() == 1 && !schema.arguments().empty() && schema.arguments().back().is_out();
}

AtenOverloads search(const std::string& name, const c10::FunctionSchema& wanted) {
  AtenOverloads result;
  const auto named = aten_overloads().find(name);
  if (named == aten_overloads().end()) {
    return result;
  }
  for (const Handle& op : named->second) {
    const c10::FunctionSchema& schema = op->schema();
    const bool out = writes_one_out(schema);
    const auto same_type = [](const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); };
    if (schema.returns().size() == 1 && (out || !schema.hasAnyAliasInfo()) &&
        std::ranges::equal(c10::ArrayRef(schema.arguments()).slice(0, schema.arguments().size() - (out ? 1 : 0)),
                           wanted.arguments(), same_type)) {
      (out ? result.out : result.functional) = op;
    }
  }
  return result;
}

bool is_runtime_number(const at::Tensor& tensor, Builder& builder) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() && !builder.is_constant(tensor);
}

}  // namespace

const AtenOverloads& find_overloads(const std::string& name, const c10::FunctionSchema& schema) {
  static std::mutex mutex;
  static std::unordered_map<const c10::FunctionSchema*, AtenOverloads> known;
  const std::scoped_lock lock(mutex);
  auto [entry, added] = known.try_emplace(&schema);
  if (added) {
    entry->second = search(name, schema);
  }
  require(entry->second.functional && entry->second.out,
          "no kernel takes these arguments, and ATen has no `out=` form of this overload");
  return entry->second;
}

std::vector<std::string> pointwise_aten_operators() {
  std::vector<std::string> names;
  for (const auto& [name, overloads] : aten_overloads()) {
    if (std::ranges::any_of(overloads, [](const Handle& op) {
          return op->hasTag(at::Tag::pointwise) && !op->hasTag(at::Tag::nondeterministic_seeded) &&
                 writes_one_out(op->schema());
        })) {
      names.push_back(name.substr(name.find("::") + 2));
    }
  }
  return names;
}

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
      positions.push_back(i);
      arguments[i] = c10::IValue();
    }
  }
  positions.push_back(arguments.size());
  arguments.emplace_back();
  TensorView output = builder.trace.allocate(result);
  builder.emit(AtenCall(overloads.out, std::move(arguments), std::move(positions)), std::move(inputs), output);
  return output;
}

TensorView emit_cast(Builder& builder, const TensorView& source, const TensorSpec& result) {
  static const Handle copy =
      std::make_shared<const c10::OperatorHandle>(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", ""));
  require(result.numel() > 0, kEmpty);
  TensorView output = builder.trace.allocate(result);
  builder.emit(AtenCall(copy, {c10::IValue(), c10::IValue(), false}, {1, 0}), {source}, output);
  return output;
}

}  // namespace stillrun::ops
