// Tensors as the Open Inference Protocol spells them: {"datatype": "FP32", "shape": [1, 2], "data": [0.5, 1]}.
// JSON has no numbers for NaN and the infinities, so they travel as "NaN", "Infinity" and "-Infinity", both ways.
// A binary tensor has the parameter "binary_data_size" in place of its data, which follows the JSON, little-endian.

#pragma once

#include <ATen/core/Tensor.h>

#include <nlohmann/json.hpp>

namespace server {

using Json = nlohmann::json;

/// Throws the parts of a message as one `std::invalid_argument`.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw std::invalid_argument(c10::str(parts...));
}

/// A member that an object must have, of the given type.
const Json& member(const Json& object, const char* key, Json::value_t type);

inline std::string name_of(const Json& object) {
  return member(object, "name", Json::value_t::string);
}

/// The member of that name in the object's "parameters", or null.
const Json* parameter(const Json& object, const char* name);

/// "BYTES" for no dtype, and "" for one that the protocol lacks.
std::string_view datatype_of(c10::ScalarType dtype);

/// The data is flat in row-major order, nested like the shape, or taken from the front of `binary`.
at::Tensor decode_tensor(const Json& json, std::string_view& binary);

/// Each appends the data to `binary`, unless that is null.
Json encode_tensor(const at::Tensor& tensor, std::string* binary);
Json encode_string(const std::string& text, std::string* binary);

}  // namespace server
