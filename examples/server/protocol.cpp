#include "protocol.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>

#include "inputs.h"

namespace server {
namespace {

constexpr int kMaxDepth = 64;

/// A leaf of the model's result.
struct Output {
  std::string place;  // By position, such as "output.0".
  std::string field;  // Such as "logits" or "hidden_states.0".
  c10::IValue value;
  bool binary = false;
  std::string name = place;  // In the answer.
};

/// Runs before the parser: it allocates for each level, and printing what it made recurses. It also puts quotes around
/// NaN and the infinities, which Python's clients leave bare.
std::string prepare(std::string_view text) {
  std::string prepared;
  size_t copied = 0;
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
    } else if (c == 'N' || c == 'I' || c == '-') {
      for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (i >= copied && text.substr(i).starts_with(word)) {
          prepared.append(text.substr(copied, i - copied)).append(c10::str('"', word, '"'));
          copied = i + word.size();
        }
      }
    }
  }
  return prepared.append(text.substr(copied));
}

Json parse(std::string_view text) {
  try {
    return Json::parse(prepare(text));
  } catch (const Json::exception& error) {
    reject("malformed JSON: ", error.what());
  }
}

/// Adds each leaf of `whole.value`. None has no leaves.
void flatten(const Output& whole, std::vector<Output>& leaves) {
  const auto add = [&](const std::string& key, const std::string& field, const c10::IValue& value) {
    flatten({whole.place + '.' + key, whole.field.empty() ? field : whole.field + '.' + field, value}, leaves);
  };
  const c10::IValue& value = whole.value;
  if (value.isTuple() || value.isList()) {
    const c10::ArrayRef<c10::IValue> items =
        value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    const auto fields = value.isTuple() ? value.toTupleRef().type()->schema() : nullptr;  // Of a named tuple.
    for (size_t i = 0; i < items.size(); ++i) {
      add(std::to_string(i), fields ? fields->arguments()[i].name() : std::to_string(i), items[i]);
    }
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      add(c10::str(entry.key()), c10::str(entry.key()), entry.value());
    }
  } else if (!value.isNone()) {
    leaves.push_back(whole);
  }
}

std::vector<Output> outputs_of(const Served& served, const c10::IValue& result, bool binary) {
  std::vector<Output> outputs;
  flatten({"output", "", result}, outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].binary = binary;
    if (served.leaves.results.size() == outputs.size()) {  // An export's classes reach C++ as flat tuples.
      outputs[i].field = served.leaves.results[i].name;
      outputs[i].name = output_name(outputs[i].field);
    }
  }
  return outputs;
}

bool flag(const Json& object, const char* name, bool otherwise) {
  const Json* value = parameter(object, name);
  if (value && !value->is_boolean()) {
    reject("the parameter '", name, "' must be true or false");
  }
  return value ? value->get<bool>() : otherwise;
}

/// Each comes back under the name that it was asked for by.
std::vector<Output> select_outputs(const std::vector<Output>& outputs, const Json& requested) {
  std::vector<Output> selected;
  for (const Json& request : requested) {
    const std::string name = name_of(request);
    auto found = std::ranges::find(outputs, name, &Output::place);
    if (found == outputs.end()) {
      found = std::ranges::find_if(outputs, [&](const Output& output) {
        return !output.field.empty() && (name == output.field || name == output_name(output.field));
      });
    }
    if (found == outputs.end()) {
      reject("unknown output '", name, "'");
    }
    if (std::ranges::find(selected, name, &Output::name) != selected.end()) {
      reject("repeated output '", name, "'");
    }
    selected.push_back({found->place, found->field, found->value, flag(request, "binary_data", found->binary), name});
  }
  return selected;
}

Json encode_output(const c10::IValue& value, std::string* binary) {
  if (value.isTensor()) {
    return encode_tensor(value.toTensor(), binary);
  }
  if (value.isScalar()) {
    const c10::Scalar number = value.toScalar();
    return encode_tensor(at::scalar_tensor(number, number.type()), binary);
  }
  if (value.isString()) {
    return encode_string(value.toStringRef(), binary);
  }
  reject("the protocol has no datatype for a result of ", value.tagKind());
}

Reply respond(const Served& served, const Json& request, std::string_view binary_inputs) {
  Json response{{"model_name", served.name}, {"model_version", kModelVersion}, {"outputs", Json::array()}};
  if (request.contains("id")) {
    response["id"] = member(request, "id", Json::value_t::string);
  }
  const auto keywords = bind_inputs(member(request, "inputs", Json::value_t::array), binary_inputs, served);
  const Json requested = request.contains("outputs") ? member(request, "outputs", Json::value_t::array) : Json();
  const bool all_binary = flag(request, "binary_data_output", false);

  std::vector<Output> outputs = outputs_of(served, served.model.run({}, keywords), all_binary);
  if (!requested.empty()) {
    outputs = select_outputs(outputs, requested);
  }
  std::string binary;
  for (const Output& output : outputs) {
    response["outputs"].emplace_back(encode_output(output.value, output.binary ? &binary : nullptr))["name"] =
        output.name;
  }
  Reply answer = reply(200, response);
  if (std::ranges::any_of(outputs, &Output::binary)) {
    answer.json_bytes = answer.body.size();
    answer.body += binary;
  }
  return answer;
}

}  // namespace

Reply infer(const Served& served, std::string_view json, std::string_view binary) {
  try {
    return respond(served, parse(json), binary);
  } catch (const c10::Error& error) {
    // The CPU allocator's error has no class of its own.
    const bool lacks_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
                              error.msg().find("DefaultCPUAllocator") != std::string::npos;
    return failure(lacks_memory ? 503 : 400, error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    return failure(503, "there is not enough memory");
  } catch (const std::exception& error) {
    return failure(400, error.what());
  }
}

std::string output_name(const std::string& field) {
  return field.empty() ? "output" : "output." + field;
}

Reply reply(int status, const Json& body) {
  return {status, body.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace), std::nullopt};
}

Reply failure(int status, std::string_view cause) {
  return reply(status, {{"error", cause}});
}

}  // namespace server
