#pragma once

// Finds, from the last step back, which tokens of each buffer can reach a result.

#include <set>
#include <variant>

#include "ops/kernels/rows/list_rows.h"
#include "runtime/plan/passes/rows/masking.h"

namespace stillrun::rows {

/// The tokens that an indexing step reads. The inputs of its coordinates count among `indices`.
struct Picked {
  kernels::ListRows::Picked part;
  ops::Step::Inputs indices;
};

/// Tokens that something reads directly: by a mask, by their places, or by indices.
using Seed = std::variant<Formula, kernels::ListRows::Fixed, Picked>;

/// Those of an attention. Either view may be absent.
struct Mask {
  TensorView added, flags;
  kernels::Hiding hiding;
  bool causal;
};

/// Some seeds, and all that those attend to under some masks. Both count by their places in a `Liveness`.
struct LiveSet {
  Batch batch;
  std::set<size_t> seeds, masks;

  auto operator<=>(const LiveSet&) const = default;
};

struct Liveness {
  /// What the readers of a buffer need of it.
  struct Demand {
    bool is_whole = false;
    bool is_early = false;  ///< The lists are made from it.
    std::optional<TokenLayout> layout;
    LiveSet live;
  };

  /// A step that need compute only some tokens.
  struct Skip {
    LiveSet live;
    TokenAxes axes;
    std::optional<Masking> masking;
  };

  Liveness(ops::Trace& trace, c10::ArrayRef<TensorView> results);

  std::vector<Seed> seeds;
  std::vector<Mask> masks;
  std::vector<Demand> demands;             ///< By buffer.
  std::vector<std::optional<Skip>> skips;  ///< By step.
  std::vector<bool> is_early;              ///< By step: it must come before the lists.
};

}  // namespace stillrun::rows
