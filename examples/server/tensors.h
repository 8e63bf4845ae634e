// Tensors as the Open Inference Protocol spells them: {"datatype": "FP32", "shape": [1, 2], "data": [0.5, 1]}.
// JSON has no numbers for NaN and the infinities, so they travel as "NaN", "Infinity" and "-Infinity", both ways.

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

/// The data is flat in row-major order, or nested like the shape.
at::Tensor decode_tensor(const Json& json);

Json encode_tensor(const at::Tensor& tensor);

}  // namespace server
