#pragma once

// The passes over the steps of one trace.

#include "ops/trace/trace.h"
#include "runtime/plan/arena_layout.h"
#include "stillrun/options.h"

namespace stillrun {

class WeightStore;

/// Runs the passes below, in this order. With `options.debug`, it verifies the trace before them and after each.
/// `results` are the views by which the buffers that outlive the plan can be read.
void optimize(ops::Trace& trace, c10::ArrayRef<TensorView> results, const Options& options, const WeightStore& weights);

/// Removes the steps that cannot raise and whose results nothing reads.
void remove_dead_steps(ops::Trace& trace);

/// Computes once what several pointwise steps compute alike, such as the mask of each layer.
void remove_duplicates(ops::Trace& trace);

/// Moves work that is the same on each trip out of a loop, and does a product on each item of a sequence in one go.
void hoist_from_loops(ops::Trace& trace);

/// Does in one go the products of one weight with evenly spaced slices of one tensor, as an unrolled loop has them.
void batch_products(ops::Trace& trace);

/// Folds the scaling and summing of products, and then an activation, into the products' epilogues,
/// so that a sum of products accumulates in one destination.
void accumulate_products(ops::Trace& trace);

/// Turns product, softmax, product into attention, whose memory is linear in the length.
void fuse_attention(ops::Trace& trace);

/// Has attention read keys and values of 16 bits where they lie, and not a copy of a whole cache in float32.
void attend_to_halves(ops::Trace& trace);

/// Has attention read keys and values that are `pool[picks]` from the pool itself, as each sequence of a generator has
/// its own place there.
void attend_to_pools(ops::Trace& trace);

/// Turns a norm that is spelled out as `x * rsqrt(mean(x * x) + epsilon)` into one pass over each row.
void fuse_rms_norm(ops::Trace& trace);

/// Joins pointwise steps that feed each other into one program.
void fuse_pointwise(ops::Trace& trace);

/// Has a pointwise step read the two pieces of a `cat` where they lie, so that a rotary embedding is one pass.
void read_through_joins(ops::Trace& trace);

/// Has producers write where a copy would have taken their result: to a slice of a `cat`, say.
void elide_copies(ops::Trace& trace);

/// Quantizes the activations wherever the weights ask for that: once for all that read them, and in the product
/// or convolution that makes them if their scale is fixed.
void quantize_activations(ops::Trace& trace, const WeightStore& weights, bool allows_winograd);

/// Has the steps that work token by token leave out those that cannot reach a result, such as the padding of a batch
/// that is pooled by its mask. Steps of their own list the live ones on each call.
void skip_dead_rows(ops::Trace& trace, c10::ArrayRef<TensorView> results);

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

  /// The step that makes all of `view`, if step `reader` alone reads it and that step could move there. Else -1.
  int private_writer(const ops::Trace& trace, const TensorView& view, int reader) const;

  std::vector<Use> buffers;
  std::vector<int> region;  ///< Of each step. Steps may move within a region, and a barrier is one by itself.
};

/// A batched product keeps all its results at once, which pays only while they stay in the cache.
constexpr int64_t kMaxBatchedBytes = int64_t{4} << 20;

/// Gives a product a first axis of `count` left operands, `gap` elements apart. Its buffer grows to hold each result.
void repeat_product(ops::Trace& trace, ops::Step& product, int64_t count, int64_t gap);

/// Drops the steps that a pass has marked.
void erase_steps(ops::Trace& trace, const std::vector<bool>& erased);

}  // namespace stillrun
