#pragma once

// How a rule gives up on a call. Each reason is a literal that `explain` prints after "step 3 falls back: ", so it says
// what is the case, in the terms of the user's model.

#include <exception>
#include <optional>
#include <utility>

namespace stillrun::ops {

/// Thrown to leave an operator to the fallback, or a loop unrolled.
class Declined : public std::exception {
 public:
  explicit Declined(const char* reason) : reason_(reason) {}
  const char* what() const noexcept override { return reason_; }

 private:
  const char* reason_;
};

/// For what eager refuses too. The fallback then raises the error that says more.
constexpr const char* kInvalid = "its arguments are invalid";
constexpr const char* kEmpty = "a tensor has no elements";
constexpr const char* kNotFloat32 = "a tensor is not float32";
constexpr const char* kMixedDtypes = "the tensors differ in dtype";
constexpr const char* kNotContiguous = "the input is not contiguous";

inline void require(bool condition, const char* otherwise) {
  if (!condition) {
    throw Declined(otherwise);
  }
}

template <class T>
T require_value(std::optional<T> value, const char* otherwise) {
  require(value.has_value(), otherwise);
  return std::move(*value);
}

}  // namespace stillrun::ops
