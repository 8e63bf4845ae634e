#pragma once

// Checks of a call against a method's schema, with errors that name the argument.

#include <ATen/core/function_schema.h>

#include <span>
#include <unordered_map>

namespace stillrun {

/// For each of the schema's arguments, its index among `positional` values followed by those of `keywords`, or nothing
/// if it takes its default.
c10::SmallVector<std::optional<size_t>, 8> match_arguments(const c10::FunctionSchema& schema, size_t positional,
                                                           std::span<const std::string> keywords);

[[noreturn]] void refuse_type(const c10::Argument& argument, const std::string& given);

/// Adds keywords and defaults to `arguments`, and checks the types.
void bind_arguments(const c10::FunctionSchema& schema, std::vector<c10::IValue>& arguments,
                    const std::unordered_map<std::string, c10::IValue>& keywords);

/// Refuses a tensor that is undefined or not on the CPU, and containers that nest too deep.
void check_contents(const c10::Argument& argument, const c10::IValue& value, int depth = 0);

}  // namespace stillrun
