#pragma once

// The passes over the steps of one trace.

#include "ops/trace.h"
#include "runtime/plan/arena_layout.h"

namespace stillrun {

/// Runs the passes below, in this order.
void optimize(ops::Trace& trace);

/// Removes the steps that cannot raise and whose results nothing reads.
void remove_dead_steps(ops::Trace& trace);

/// Moves work that is the same on each trip out of a loop, and does a product on each item of a sequence in one go.
void hoist_from_loops(ops::Trace& trace);

/// The evaluator. Folds the scaling and summing of products, and then an activation, into the products' epilogues,
/// so that a sum of products accumulates in one destination.
void accumulate_products(ops::Trace& trace);

/// Joins pointwise steps that feed each other into one program.
void fuse_pointwise(ops::Trace& trace);

/// Has producers write where a copy would have taken their result: to a slice of a `cat`, say.
void elide_copies(ops::Trace& trace);

/// Lets a step write over an input that dies there.
void share_in_place(ops::Trace& trace);

/// For each buffer, the steps over which it must keep its contents.
std::vector<Lifetime> find_lifetimes(const ops::Trace& trace);

/// Who reads and writes each buffer.
struct Uses {
  struct Use {
    int reads = 0, writes = 0;
    int writer = -1;  ///< The last.
  };

  explicit Uses(const ops::Trace& trace);

  Use& operator[](const TensorView& view) { return buffers[view.buffer]; }

  std::vector<Use> buffers;
  std::vector<int> region;  ///< Of each step. Steps may move within a region, and a barrier is one by itself.
};

/// Drops the steps that a pass has marked.
void erase_steps(ops::Trace& trace, const std::vector<bool>& erased);

}  // namespace stillrun
