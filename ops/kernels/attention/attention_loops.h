#pragma once

#include "ops/kernels/isa.h"

namespace stillrun::kernels {

/// The scores of some queries, in rows that are padded to whole vectors and follow one another.
struct Scores {
  float* data;
  int64_t queries, keys, stride;
  float scale;
  const float* mask;  ///< May be null.
  int64_t mask_query_stride, mask_key_stride;
  int64_t visible;  ///< The keys that the first query sees. Each later one sees one more.
  bool blind_gives_nan;
};

struct AttentionLoops {
  /// Scales and masks the scores, and turns them into weights in place.
  void (*softmax)(const Scores& scores);
};

}  // namespace stillrun::kernels
