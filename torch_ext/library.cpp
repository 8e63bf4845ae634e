// `torch.ops.stillrun` and `torch.classes.stillrun`. They need no Python, only this library loaded.

#include <ATen/ops/from_blob.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "runtime/archive/archive.h"
#include "runtime/engine/arguments.h"
#include "runtime/program/nesting.h"
#include "runtime/support/modes.h"
#include "torch_ext/handle.h"

namespace stillrun {
namespace {

using HandlePtr = c10::intrusive_ptr<Handle>;

c10::IValue call(const HandlePtr& handle, const std::string& name, std::vector<c10::IValue> arguments) {
  const Method& method = handle->engine->method(name);
  bind_arguments(method.schema, arguments, {});
  return handle->engine->run(method, arguments);
}

/// A value of the argument's type made of the next tensors. A list takes all that are left.
c10::IValue unflatten(const c10::Argument& argument, const c10::TypePtr& type, c10::ArrayRef<at::Tensor>& leaves) {
  if (const auto tuple = type->cast<c10::TupleType>()) {
    std::vector<c10::IValue> elements;
    for (const c10::TypePtr& element : tuple->elements()) {
      elements.push_back(unflatten(argument, element, leaves));
    }
    return c10::ivalue::Tuple::createNamed(std::move(elements), type);
  }
  if (type->isSubtypeOf(*c10::ListType::ofTensors())) {
    return std::exchange(leaves, {});
  }
  TORCH_CHECK_TYPE(c10::TensorType::get()->isSubtypeOf(*type), "stillrun: argument '", argument.name(), "' is ",
                   argument.type()->repr_str(), ", which a list of tensors cannot give. Use the model's call method");
  TORCH_CHECK_TYPE(!leaves.empty(), "stillrun: argument '", argument.name(), "' is missing a tensor");
  return std::exchange(leaves, leaves.slice(1)).front();
}

void flatten(const c10::IValue& value, std::vector<at::Tensor>& leaves) {
  if (value.isTensor()) {
    leaves.push_back(value.toTensor());
    return;
  }
  TORCH_CHECK_TYPE(value.isTuple() || value.isList() || value.isGenericDict() || value.isNone(),
                   "stillrun: the result holds ", value.type()->repr_str(),
                   ", which a list of tensors cannot. Use the model's call method");
  for_each_child(value, [&](const c10::IValue& child) { flatten(child, leaves); });
}

std::vector<at::Tensor> run(const HandlePtr& handle, c10::ArrayRef<at::Tensor> inputs) {
  std::vector<c10::IValue> arguments;
  for (const c10::Argument& argument : handle->engine->method("forward").schema.arguments()) {
    if (!inputs.empty() || !argument.default_value()) {
      arguments.push_back(unflatten(argument, argument.type(), inputs));
    }
  }
  arguments.insert(arguments.end(), inputs.begin(), inputs.end());  // Too many, which `call` reports.
  std::vector<at::Tensor> outputs;
  flatten(call(handle, "forward", std::move(arguments)), outputs);
  return outputs;
}

/// The bytes of the model's archive.
at::Tensor get_state(const HandlePtr& handle) {
  const OwnModes modes;
  const auto bytes = std::make_shared<std::string>(archive_bytes(*handle->engine));
  return at::from_blob(
      bytes->data(), {std::ssize(*bytes)}, [bytes](void*) {}, c10::kByte);
}

HandlePtr from_state(const at::Tensor& state) {
  const at::Tensor bytes = state.cpu().contiguous();
  const Archive archive = read_archive(
      Input::of_bytes({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()}, "a stored model"));
  return c10::make_intrusive<Handle>(std::make_shared<const Engine>(archive.main().program, archive.main().options));
}

}  // namespace

TORCH_LIBRARY(stillrun, library) {
  library.class_<Handle>("Model")
      .def("call",
           [](const HandlePtr& self, const std::string& method, const c10::IValue& arguments) {
             TORCH_CHECK_TYPE(arguments.isTuple(), "stillrun: the arguments must be a tuple, but got ",
                              arguments.type()->repr_str());
             return call(self, method, arguments.toTupleRef().elements().vec());
           })
      .def_pickle([](const HandlePtr& self) { return get_state(self); },
                  [](const at::Tensor& state) { return from_state(state); });
  // With no schema given, TorchScript assumes that it may write to its inputs and return them, as a model may.
  library.def("run", run);
  // Exports in format 1 name it, since TorchScript cannot call this overload of `view`.
  library.def("_view_as_dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)",
              [](const at::Tensor& self, c10::ScalarType dtype) { return self.view(dtype); });
}

}  // namespace stillrun
