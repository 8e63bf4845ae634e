#pragma once

// What an FX graph needs beside the dispatcher's operators: arithmetic on sizes, questions to tensors, containers and
// messages. Each has the name and the meaning that TorchScript gives it, so that a program can be written out as that.

#include <ATen/core/jit_type.h>

#include "runtime/program/operators.h"

namespace stillrun {

using Types = std::vector<c10::TypePtr>;

inline bool are_equal(const Types& a, const Types& b) {
  return std::ranges::equal(a, b, [](const c10::TypePtr& left, const c10::TypePtr& right) { return *left == *right; });
}

struct TypedOperator {
  ops::Operator op;
  Types results;
};

/// Nothing if no primitive of that name takes inputs of those types.
std::optional<TypedOperator> find_primitive(const std::string& name, const Types& inputs);

}  // namespace stillrun
