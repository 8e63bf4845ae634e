#include "metadata.h"

#include <ATen/core/jit_type.h>

namespace server {
namespace {

Json describe(const std::string& name, std::string_view datatype, const std::vector<int64_t>& shape) {
  return {{"name", name}, {"datatype", datatype}, {"shape", shape}};
}

/// From a script's type, which tells nothing of a tensor's dtype or rank, nor of the items of a list or a dict.
void describe(const std::string& name, const c10::Type& type, Json& leaves) {
  switch (type.kind()) {
    case c10::TypeKind::OptionalType:
      return describe(name, *type.containedType(0), leaves);
    case c10::TypeKind::TupleType:
      for (size_t i = 0; i < type.containedTypeSize(); ++i) {
        describe(c10::str(name, '.', i), *type.containedType(i), leaves);
      }
      return;
    case c10::TypeKind::TensorType:
      leaves.push_back(describe(name, "FP32", {-1}));  // The protocol has no word for "any".
      leaves.back()["parameters"] = {{"is_a_guess", true}};
      return;
    case c10::TypeKind::IntType:
      return leaves.push_back(describe(name, "INT64", {}));
    case c10::TypeKind::FloatType:
      return leaves.push_back(describe(name, "FP64", {}));
    case c10::TypeKind::BoolType:
      return leaves.push_back(describe(name, "BOOL", {}));
    case c10::TypeKind::StringType:
      return leaves.push_back(describe(name, "BYTES", {}));
    default:
      return;
  }
}

/// From what an export recorded.
Json describe(const std::vector<stillrun::Leaves::Leaf>& recorded, bool are_outputs) {
  Json leaves = Json::array();
  for (const auto& [name, dtype, shape] : recorded) {
    leaves.push_back(describe(are_outputs ? output_name(name) : name, datatype_of(dtype), shape));
  }
  return leaves;
}

}  // namespace

Reply server_metadata() {
  return reply(200, {{"name", "stillrun"}, {"version", STILLRUN_VERSION}, {"extensions", {"binary_tensor_data"}}});
}

Reply model_metadata(const Served& served) {
  Json inputs = describe(served.leaves.arguments, /*are_outputs=*/false);
  Json outputs = describe(served.leaves.results, /*are_outputs=*/true);
  if (inputs.empty() && outputs.empty()) {
    for (const c10::Argument& argument : served.model.schema().arguments()) {
      describe(argument.name(), *argument.type(), inputs);
    }
    describe("output", *served.model.schema().returns()[0].type(), outputs);
  }
  return reply(200, {{"name", served.name},
                     {"versions", {kModelVersion}},
                     {"platform", "stillrun"},
                     {"inputs", inputs},
                     {"outputs", outputs}});
}

Reply ready(const Served& served) {
  return reply(200, {{"name", served.name}, {"ready", true}});
}

}  // namespace server
