#pragma once

// How a rule gives up on a call. Each reason is what `explain` prints for the step, so it says
// what is the case, in the terms of the user's model.

#include <c10/util/FunctionRef.h>

#include <optional>
#include <stdexcept>
#include <utility>

namespace stillrun::ops {

/// Thrown to leave an operator to the fallback, or a loop unrolled. Plans remember that, so nothing else counts as a
/// decline: any other exception is a bug or a lack of memory, and fails the call.
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// For what eager refuses too. The fallback then raises the error that says more.
constexpr const char* kInvalid = "its arguments are invalid";
constexpr const char* kEmpty = "a tensor has no elements";
constexpr const char* kTooLarge = "a tensor has more bytes than 64 bits can count";
constexpr const char* kOtherOverload = "no kernel takes this overload";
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

/// Runs a call of ATen. If ATen refuses the arguments, it declines with ATen's reason.
void decline_if_refused(c10::function_ref<void()> call);

bool is_out_of_memory(const std::exception& error);

}  // namespace stillrun::ops
