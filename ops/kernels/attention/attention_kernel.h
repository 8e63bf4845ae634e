#pragma once

#include "ops/kernels/attention/attention.h"
#include "ops/kernels/attention/head_rows.h"

// The kernels among which `attention.cpp` chooses, and what they share.
namespace stillrun::kernels {

/// Packs the keys of a head once, for many queries.
KernelPtr make_packed_attention(const Attention& work, Target target);

/// Streams the keys past a few queries, as a step of decoding has them.
KernelPtr make_streaming_attention(const Attention& work, Target target);

class AttentionKernel : public Kernel {
 protected:
  /// One head, from some query on.
  struct Head {
    int64_t query;
    const float* q;
    const void *k, *v;
    Masks masks;
    float* out;
  };

  AttentionKernel(const Attention& work, Target target);

  /// Throws if a row of the batch picks none of the pool.
  void check_picks(const Operands& operands) const;

  /// `index` counts over the batch and the heads.
  Head head_of(const Operands& operands, int64_t index, int64_t query) const;

  /// The keys that some of the head's next `queries` may see, from query `first` on.
  KeyRange seen_keys(const Head& head, int64_t first, int64_t queries, bool skips) const;

  /// Where the scores of query `first` and the following ones go.
  Scores scores_for(const Head& head, int64_t first, KeyRange keys, bool are_first, float* data) const;

  /// A key that is hidden by a finite number has weight for a query that sees no better one.
  bool outweighs_hidden_keys(const Running& running) const;

  void finish(const Head& head, const Running& running) const;

  // NOLINTBEGIN(*-non-private-member-variables-in-classes)
  const Attention work_;
  const AttentionLoops& loops_;
  const TileLoops& tiles_;
  const HeadRows k_, v_;
  const bool can_skip_;  ///< Its mask may hide keys.
  const bool skips_;     ///< It looks for those on every call.
  // NOLINTEND(*-non-private-member-variables-in-classes)
};

}  // namespace stillrun::kernels
