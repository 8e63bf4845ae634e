#pragma once

// How ATen's pointwise operators are computed from the entries of the elementwise table.

#include "ops/lowering/call.h"
#include "ops/lowering/formula.h"

namespace stillrun::ops {

/// One call, with its operands loaded on demand.
struct Operands {
  using Value = Formula::Value;

  Call& call;
  Formula& formula;

  Value operator[](size_t index) const {
    return call[index].isTensor() ? formula.load(call.builder.read(call.tensor(index)))
                                  : formula.constant(to_float(to_real(call[index])));
  }

  Value number_or(size_t index, float otherwise) const {
    return formula.constant(call[index].isNone() ? otherwise : to_float(to_real(call[index])));
  }

  Value apply(std::string_view op, c10::ArrayRef<Value> values) const { return formula.apply(op, values); }
};

/// How an operator is computed from the entries of the elementwise table.
struct Spelling {
  kernels::Typing typing = kernels::Typing::Same;
  std::function<Formula::Value(const Operands&)> compute;
  bool promotes = false;  ///< Eager takes operands of any mix of dtypes.
  int condition = -1;     ///< The argument that is a mask of bools.
};

/// By the operator's name, without "aten::".
std::unordered_map<std::string, Spelling> spellings();

}  // namespace stillrun::ops
