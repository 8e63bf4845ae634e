#include "inputs.h"

#include <ATen/core/Dict.h>
#include <ATen/core/List.h>
#include <ATen/core/jit_type.h>

#include <deque>
#include <map>

namespace server {
namespace {

using Tensors = std::map<std::string, at::Tensor>;

bool is_within(const std::string& name, const std::string& path) {
  return name == path || name.starts_with(path + '.');
}

c10::TypePtr first_item(const c10::Type& container) {
  return container.containedType(container.kind() == c10::TypeKind::DictType ? 1 : 0);
}

/// Builds one argument, and takes the tensors that it uses.
struct Binder {
  c10::IValue build(const c10::TypePtr& type, const std::string& path) {
    switch (type->kind()) {
      case c10::TypeKind::NoneType:
        return {};
      case c10::TypeKind::OptionalType:
        return build(type->containedType(0), path);
      case c10::TypeKind::TupleType:
        return tuple(*type, path);
      case c10::TypeKind::ListType:
        return recorded.empty() ? leaf(*type, path) : list(type->containedType(0), path);
      case c10::TypeKind::DictType:
        return recorded.empty() ? leaf(*type, path) : dict(type->containedType(1), path);
      default:
        return leaf(*type, path);
    }
  }

  c10::IValue tuple(const c10::Type& type, const std::string& path) {
    std::vector<c10::IValue> items;
    for (const c10::TypePtr& item : type.containedTypes()) {
      items.push_back(build(item, c10::str(path, '.', items.size())));
    }
    return c10::ivalue::Tuple::create(std::move(items));
  }

  c10::IValue list(const c10::TypePtr& item, const std::string& path) {
    c10::impl::GenericList items(item);
    while (!recorded.empty() && is_within(recorded.front(), path)) {
      items.push_back(build(item, c10::str(path, '.', items.size())));
    }
    return items;
  }

  c10::IValue dict(const c10::TypePtr& item, const std::string& path) {
    c10::impl::GenericDict items(c10::StringType::get(), item);
    while (!recorded.empty() && is_within(recorded.front(), path)) {
      std::string key = recorded.front().substr(path.size() + 1);  // It may have dots of its own.
      for (c10::TypePtr inner = item; !inner->containedTypes().empty(); inner = first_item(*inner)) {
        key.resize(key.rfind('.'));
      }
      items.insert(key, build(item, path + '.' + key));
    }
    return items;
  }

  /// The protocol has only tensors, so one of a single element stands for an int, a float or a bool.
  c10::IValue leaf(const c10::Type& type, const std::string& path) {
    const std::string name = recorded.empty() ? path : recorded.front();
    if (!recorded.empty()) {
      recorded.pop_front();
    }
    auto found = tensors.extract(name);
    if (!found) {
      reject("input '", name, "' is missing");
    }
    const at::Tensor& tensor = found.mapped();
    if (!type.isSubtypeOf(*c10::NumberType::get()) && type.kind() != c10::TypeKind::BoolType) {
      return tensor;
    }
    if (tensor.numel() != 1) {
      reject("input '", name, "': the model takes one ", type.str(), ", but the data has ", tensor.numel(),
             " elements");
    }
    return tensor.item();
  }

  Tensors& tensors;
  std::deque<std::string> recorded;  // The names that an export has for the leaves to come. A script has none.
};

Tensors decode_inputs(const Json& inputs, std::string_view binary) {
  Tensors tensors;
  for (const Json& input : inputs) {
    const std::string name = name_of(input);
    if (tensors.contains(name)) {
      reject("repeated input '", name, "'");
    }
    try {
      tensors[name] = decode_tensor(input, binary);
    } catch (const std::invalid_argument& error) {
      reject("input '", name, "': ", error.what());
    }
  }
  if (!binary.empty()) {
    reject("the body has ", binary.size(), " bytes after the JSON that belong to no input");
  }
  return tensors;
}

}  // namespace

stillrun::Model::Keywords bind_inputs(const Json& inputs, std::string_view binary, const Served& served) {
  Tensors tensors = decode_inputs(inputs, binary);
  stillrun::Model::Keywords keywords;
  for (const c10::Argument& argument : served.model.schema().arguments()) {
    Binder binder{tensors, {}};
    for (const stillrun::Leaves::Leaf& leaf : served.leaves.arguments) {
      if (is_within(leaf.name, argument.name())) {
        binder.recorded.push_back(leaf.name);
      }
    }
    const bool is_given =
        std::ranges::any_of(tensors, [&](const auto& entry) { return is_within(entry.first, argument.name()); });
    if (is_given || argument.type()->kind() == c10::TypeKind::NoneType) {
      keywords[argument.name()] = binder.build(argument.type(), argument.name());
    }
  }
  if (!tensors.empty()) {
    reject("unknown input '", tensors.begin()->first, "': the model is ", served.model.schema());
  }
  return keywords;
}

}  // namespace server
