#pragma once

#include "ops/lowering/builder.h"

namespace stillrun::ops {

/// A position along one axis for each index of that axis of the result.
struct Picks {
  int64_t axis = 0;
  std::vector<int64_t> positions;
};

/// Emits the copy of `table`, with its axes picked from so, to `out`.
void emit_picks(Builder& builder, const TensorView& table, c10::ArrayRef<Picks> picks, const TensorView& out);

}  // namespace stillrun::ops
