#include "tensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <span>
#include <utility>

namespace server {
namespace {

constexpr size_t kMaxRank = 32;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

using Elements = std::vector<const Json*>;

/// Enough of a client's value to recognise it by.
std::string excerpt(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 40);
}

std::optional<double> to_real(const Json& value) {
  if (value.is_number()) {
    return value.get<double>();
  }
  if (value == "NaN") {
    return std::numeric_limits<double>::quiet_NaN();
  }
  if (value == "Infinity" || value == "-Infinity") {
    return value == "Infinity" ? kInfinity : -kInfinity;
  }
  return std::nullopt;
}

Json from_real(double value) {
  if (std::isfinite(value)) {
    return value;
  }
  return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
}

/// Nothing if the value is of another kind or out of range.
template <class T>
std::optional<T> to_element(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    if (value.is_boolean()) {
      return value.get<bool>();
    }
  } else if constexpr (std::is_integral_v<T>) {
    if (value.is_number_unsigned() ? std::in_range<T>(value.get<uint64_t>())
                                   : value.is_number_integer() && std::in_range<T>(value.get<int64_t>())) {
      return value.get<T>();
    }
  } else if (const std::optional<double> real = to_real(value)) {
    const auto rounded = static_cast<T>(*real);
    if (std::isinf(static_cast<double>(rounded)) == std::isinf(*real)) {
      return rounded;
    }
  }
  return std::nullopt;
}

/// Gives the first element that is no `T`, if any.
template <class T>
const Json* read_elements(const Elements& elements, void* data) {
  T* next = static_cast<T*>(data);
  for (const Json* element : elements) {
    const std::optional<T> value = to_element<T>(*element);
    if (!value) {
      return element;
    }
    *next++ = *value;
  }
  return nullptr;
}

template <class T>
Json write_elements(const void* data, size_t count) {
  Json::array_t elements;
  elements.reserve(count);
  for (const T value : std::span(static_cast<const T*>(data), count)) {
    if constexpr (std::is_integral_v<T>) {
      elements.emplace_back(value);
    } else {
      elements.push_back(from_real(static_cast<double>(value)));
    }
  }
  return elements;
}

struct Datatype {
  std::string_view name;
  c10::ScalarType dtype;
  const Json* (*read)(const Elements& elements, void* data);
  Json (*write)(const void* data, size_t count);
};

template <class T>
constexpr Datatype datatype(std::string_view name) {
  return {name, c10::CppTypeToScalarType<T>::value, read_elements<T>, write_elements<T>};
}

constexpr std::array kDatatypes{
    datatype<bool>("BOOL"),       datatype<uint8_t>("UINT8"),      datatype<uint16_t>("UINT16"),
    datatype<uint32_t>("UINT32"), datatype<uint64_t>("UINT64"),    datatype<int8_t>("INT8"),
    datatype<int16_t>("INT16"),   datatype<int32_t>("INT32"),      datatype<int64_t>("INT64"),
    datatype<c10::Half>("FP16"),  datatype<c10::BFloat16>("BF16"), datatype<float>("FP32"),
    datatype<double>("FP64"),
};

std::vector<int64_t> decode_shape(const Json& json) {
  if (json.size() > kMaxRank) {
    reject("the shape has more than ", kMaxRank, " dimensions");
  }
  std::vector<int64_t> shape;
  int64_t extent = 1;  // Strides can overflow even where a size of 0 leaves no elements.
  for (const Json& item : json) {
    const std::optional<int64_t> size = to_element<int64_t>(item);
    if (!size || *size < 0) {
      reject("the shape holds ", excerpt(item), ", which is not a size");
    }
    if (__builtin_mul_overflow(extent, std::max<int64_t>(*size, 1), &extent)) {
      reject("the shape overflows");
    }
    shape.push_back(*size);
  }
  return shape;
}

void collect_nested(const Json& data, c10::IntArrayRef shape, Elements& elements) {
  if (shape.empty()) {
    elements.push_back(&data);
    return;
  }
  if (!data.is_array() || std::cmp_not_equal(data.size(), shape.front())) {
    reject("the data is not nested like the shape: ", excerpt(data), " should be an array of ", shape.front());
  }
  for (const Json& row : data) {
    collect_nested(row, shape.slice(1), elements);
  }
}

Elements collect(const Json& data, c10::IntArrayRef shape) {
  Elements elements;
  if (!data.empty() && data.front().is_array()) {
    collect_nested(data, shape, elements);
    return elements;
  }
  const int64_t count = c10::multiply_integers(shape);
  if (std::cmp_not_equal(data.size(), count)) {
    reject("the shape ", shape, " has ", count, " elements, but the data has ", data.size());
  }
  collect_nested(data, {count}, elements);
  return elements;
}

at::Tensor decode_binary(const Json& size, const Datatype& type, c10::IntArrayRef shape, std::string_view& binary) {
  const std::optional<size_t> bytes = to_element<size_t>(size);
  if (!bytes || *bytes > binary.size()) {
    reject("binary_data_size is ", excerpt(size), ", but ", binary.size(), " bytes are left after the JSON");
  }
  const size_t element = c10::elementSize(type.dtype);
  const int64_t count = c10::multiply_integers(shape);
  if (*bytes % element != 0 || std::cmp_not_equal(*bytes / element, count)) {
    reject("the shape ", shape, " has ", count, " elements of ", element, " bytes, but binary_data_size is ", *bytes);
  }
  const std::string_view data = std::exchange(binary, binary.substr(*bytes)).substr(0, *bytes);
  if (type.dtype == c10::kBool && data.find_first_not_of(std::string_view("\0\1", 2)) != std::string_view::npos) {
    reject("the data holds a byte other than 0 and 1, which does not fit BOOL");
  }
  at::Tensor tensor = at::empty(shape, type.dtype);
  std::ranges::copy(data, static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

Json encode_binary(std::string_view datatype, c10::IntArrayRef shape, std::string_view data, std::string& binary) {
  binary += data;
  return {{"datatype", datatype}, {"shape", shape.vec()}, {"parameters", {{"binary_data_size", data.size()}}}};
}

}  // namespace

const Json& member(const Json& object, const char* key, Json::value_t type) {
  const auto found = object.find(key);
  if (found == object.end() || found->type() != type) {
    reject("expected an object with the ", Json(type).type_name(), " '", key, "'");
  }
  return *found;
}

const Json* parameter(const Json& object, const char* name) {
  if (!object.contains("parameters")) {
    return nullptr;
  }
  const Json& parameters = member(object, "parameters", Json::value_t::object);
  return parameters.contains(name) ? &parameters[name] : nullptr;
}

std::string_view datatype_of(c10::ScalarType dtype) {
  const auto type = std::ranges::find(kDatatypes, dtype, &Datatype::dtype);
  return type != kDatatypes.end() ? type->name : dtype == c10::ScalarType::Undefined ? "BYTES" : "";
}

at::Tensor decode_tensor(const Json& json, std::string_view& binary) {
  const Json& name = member(json, "datatype", Json::value_t::string);
  const auto type = std::ranges::find(kDatatypes, name.get<std::string_view>(), &Datatype::name);
  if (type == kDatatypes.end()) {
    reject("unknown datatype ", excerpt(name));
  }
  const std::vector<int64_t> shape = decode_shape(member(json, "shape", Json::value_t::array));
  // The data is counted first, so a shape alone cannot make the server allocate.
  if (const Json* size = parameter(json, "binary_data_size")) {
    return decode_binary(*size, *type, shape, binary);
  }
  const Elements elements = collect(member(json, "data", Json::value_t::array), shape);
  at::Tensor tensor = at::empty(shape, type->dtype);
  if (const Json* misfit = type->read(elements, tensor.mutable_data_ptr())) {
    reject("the data holds ", excerpt(*misfit), ", which does not fit ", type->name);
  }
  return tensor;
}

Json encode_tensor(const at::Tensor& tensor, std::string* binary) {
  const auto type = std::ranges::find(kDatatypes, tensor.scalar_type(), &Datatype::dtype);
  if (type == kDatatypes.end()) {
    reject("the protocol has no datatype for a result of ", tensor.scalar_type());
  }
  const at::Tensor dense = tensor.resolve_neg().contiguous();
  if (binary) {
    return encode_binary(type->name, dense.sizes(), {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()},
                         *binary);
  }
  return {{"datatype", type->name},
          {"shape", dense.sizes().vec()},
          {"data", type->write(dense.const_data_ptr(), dense.numel())}};
}

Json encode_string(const std::string& text, std::string* binary) {
  if (binary) {
    const auto length = std::bit_cast<std::array<char, 4>>(static_cast<uint32_t>(text.size()));
    return encode_binary("BYTES", {}, std::string(length.begin(), length.end()) + text, *binary);
  }
  return {{"datatype", "BYTES"}, {"shape", Json::array()}, {"data", Json::array({text})}};
}

}  // namespace server
