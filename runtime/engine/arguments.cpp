#include "runtime/engine/arguments.h"

#include <ATen/core/Tensor.h>

#include "runtime/program/nesting.h"

namespace stillrun {

c10::SmallVector<std::optional<size_t>, 8> match_arguments(const c10::FunctionSchema& schema, size_t positional,
                                                           std::span<const std::string> keywords) {
  const std::vector<c10::Argument>& wanted = schema.arguments();
  TORCH_CHECK_TYPE(positional <= wanted.size(), "stillrun: expected at most ", wanted.size(), " argument(s), but got ",
                   positional, ". The signature is ", schema);
  c10::SmallVector<std::optional<size_t>, 8> places(wanted.size());
  for (size_t i = 0; i < positional; ++i) {
    places[i] = i;
  }
  for (size_t i = 0; i < keywords.size(); ++i) {
    const std::optional<int> index = schema.argumentIndexWithName(keywords[i]);
    TORCH_CHECK_TYPE(index, "stillrun: there is no argument '", keywords[i], "'. The signature is ", schema);
    TORCH_CHECK_TYPE(!places[*index], "stillrun: argument '", keywords[i], "' was given twice");
    places[*index] = positional + i;
  }
  for (size_t i = 0; i < wanted.size(); ++i) {
    TORCH_CHECK_TYPE(places[i] || wanted[i].default_value(), "stillrun: argument '", wanted[i].name(),
                     "' is missing. The signature is ", schema);
  }
  return places;
}

void refuse_type(const c10::Argument& argument, const std::string& given) {
  C10_THROW_ERROR(TypeError, c10::str("stillrun: argument '", argument.name(), "' must be ",
                                      argument.type()->annotation_str(), ", but got ", given));
}

void bind_arguments(const c10::FunctionSchema& schema, std::vector<c10::IValue>& arguments,
                    const std::unordered_map<std::string, c10::IValue>& keywords) {
  const std::vector<c10::Argument>& wanted = schema.arguments();
  if (arguments.size() != wanted.size() || !keywords.empty()) {
    const size_t positional = arguments.size();
    std::vector<std::string> names;
    for (const auto& [name, value] : keywords) {
      names.push_back(name);
      arguments.push_back(value);
    }
    std::vector<c10::IValue> bound;
    for (const std::optional<size_t> place : match_arguments(schema, positional, names)) {
      bound.push_back(place ? arguments[*place] : wanted[bound.size()].default_value().value());
    }
    arguments = std::move(bound);
  }
  for (size_t i = 0; i < wanted.size(); ++i) {
    const c10::TypeKind kind = wanted[i].type()->kind();
    if (kind == c10::TypeKind::FloatType && arguments[i].isInt()) {
      arguments[i] = static_cast<double>(arguments[i].toInt());
    }
    if (!(kind == c10::TypeKind::TensorType && arguments[i].isTensor())) {
      check_contents(wanted[i], arguments[i]);  // Finding the type recurses.
      if (!arguments[i].type()->isSubtypeOf(*wanted[i].type())) {
        refuse_type(wanted[i], arguments[i].type()->repr_str());
      }
    }
  }
}

void check_contents(const c10::Argument& argument, const c10::IValue& value, int depth) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    TORCH_CHECK_VALUE(tensor.defined(), "stillrun: argument '", argument.name(), "' has an undefined tensor");
    TORCH_CHECK(tensor.is_cpu(), "stillrun: argument '", argument.name(), "' has a tensor on the device '",
                tensor.device(), "', but models run on the CPU. Move it with .cpu()");
    return;
  }
  for_each_child(value, [&](const c10::IValue& child) {
    TORCH_CHECK_VALUE(depth < kMaxNesting, "stillrun: argument '", argument.name(), "' nests containers more than ",
                      kMaxNesting, " deep");
    check_contents(argument, child, depth + 1);
  });
}

}  // namespace stillrun
