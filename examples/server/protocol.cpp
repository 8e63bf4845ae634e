#include "protocol.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>

#include "tensors.h"

namespace server {
namespace {

constexpr int kMaxDepth = 64;

using NamedValues = std::vector<std::pair<std::string, c10::IValue>>;

Reply reply(int status, const Json& body) {
  return {status, body.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace)};
}

/// Runs before the parser: it allocates for each level, and printing what it made recurses.
void check_depth(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\';
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxDepth) {
      reject("the JSON is nested more than ", kMaxDepth, " deep");
    }
  }
}

Json parse(std::string_view text) {
  check_depth(text);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    reject("malformed JSON: ", error.what());
  }
}

std::string name_of(const Json& object) {
  return member(object, "name", Json::value_t::string);
}

/// The protocol has only tensors, so one of a single element stands for an int, a float or a bool.
c10::IValue to_argument(const at::Tensor& tensor, const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::OptionalType:
      return to_argument(tensor, *type.containedType(0));
    case c10::TypeKind::IntType:
    case c10::TypeKind::FloatType:
    case c10::TypeKind::BoolType:
      if (tensor.numel() != 1) {
        reject("the model takes one ", type.str(), ", but the data has ", tensor.numel(), " elements");
      }
      return tensor.item();
    default:
      return tensor;
  }
}

/// The model itself reports a missing input, and one of the wrong type.
stillrun::Model::Keywords bind_inputs(const Json& inputs, const c10::FunctionSchema& schema) {
  stillrun::Model::Keywords keywords;
  for (const Json& input : inputs) {
    const std::string name = name_of(input);
    const std::optional<int> index = schema.argumentIndexWithName(name);
    if (!index) {
      reject("unknown input '", name, "': the model is ", schema);
    }
    if (keywords.contains(name)) {
      reject("repeated input '", name, "'");
    }
    try {
      keywords[name] = to_argument(decode_tensor(input), *schema.arguments()[*index].type());
    } catch (const std::invalid_argument& error) {
      reject("input '", name, "': ", error.what());
    }
  }
  return keywords;
}

/// Names each leaf of a result by its path, such as "output.0" or "output.logits". None has no leaves.
void flatten(const std::string& path, const c10::IValue& value, NamedValues& leaves) {
  if (value.isTuple() || value.isList()) {
    const c10::ArrayRef<c10::IValue> items =
        value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    for (size_t i = 0; i < items.size(); ++i) {
      flatten(c10::str(path, '.', i), items[i], leaves);
    }
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      flatten(c10::str(path, '.', entry.key()), entry.value(), leaves);
    }
  } else if (!value.isNone()) {
    leaves.emplace_back(path, value);
  }
}

NamedValues select_outputs(const NamedValues& results, const Json& requested) {
  NamedValues selected;
  for (const Json& output : requested) {
    const std::string name = name_of(output);
    const auto has_name = [&](const auto& result) { return result.first == name; };
    const auto found = std::ranges::find_if(results, has_name);
    if (found == results.end()) {
      reject("unknown output '", name, "'");
    }
    if (std::ranges::any_of(selected, has_name)) {
      reject("repeated output '", name, "'");
    }
    selected.push_back(*found);
  }
  return selected;
}

Json encode_output(const c10::IValue& value) {
  if (value.isTensor()) {
    return encode_tensor(value.toTensor());
  }
  if (value.isScalar()) {
    const c10::Scalar number = value.toScalar();
    return encode_tensor(at::scalar_tensor(number, number.type()));
  }
  if (value.isString()) {
    return {{"datatype", "BYTES"}, {"shape", Json::array()}, {"data", Json::array({value.toStringRef()})}};
  }
  reject("the protocol has no datatype for a result of ", value.tagKind());
}

Json respond(const stillrun::Model& model, const std::string& model_name, const Json& request) {
  Json response{{"model_name", model_name}, {"outputs", Json::array()}};
  if (request.contains("id")) {
    response["id"] = member(request, "id", Json::value_t::string);
  }
  const auto keywords = bind_inputs(member(request, "inputs", Json::value_t::array), model.schema());
  const Json requested = request.contains("outputs") ? member(request, "outputs", Json::value_t::array) : Json();

  NamedValues results;
  flatten("output", model.run({}, keywords), results);
  for (const auto& [name, value] : requested.empty() ? results : select_outputs(results, requested)) {
    response["outputs"].emplace_back(encode_output(value))["name"] = name;
  }
  return response;
}

}  // namespace

Reply infer(const stillrun::Model& model, const std::string& model_name, std::string_view body) {
  try {
    return reply(200, respond(model, model_name, parse(body)));
  } catch (const c10::Error& error) {
    return failure(400, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return failure(400, error.what());
  }
}

Reply ready(const std::string& model_name) {
  return reply(200, {{"name", model_name}, {"ready", true}});
}

Reply failure(int status, std::string_view cause) {
  return reply(status, {{"error", cause}});
}

}  // namespace server
