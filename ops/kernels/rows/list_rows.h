#pragma once

#include "ops/kernels/attention/attention_loops.h"
#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// Lists the *live* tokens of a batch of texts: the seeds, and all that those attend to, directly or not. The output is
/// int32: their number, and then `text * length + place` for each in rising order. Each part names its inputs by index.
struct ListRows {
  /// The tokens whose bool is set, in a contiguous input.
  struct Flagged {
    size_t input;
  };

  /// The same places of each text.
  struct Fixed {
    int64_t first, count;
  };

  /// A token for each index of `sizes`. A negative coordinate counts from the end, and one out of range picks nothing.
  struct Picked {
    /// An element of an input, or with no input the offset itself.
    struct Coordinate {
      std::optional<size_t> input;
      Dims strides;
      bool is_narrow = false;  ///< int32, not int64.
    };

    Dims sizes;
    Coordinate text, place;
  };

  /// The masks of an attention among the same tokens. Strides are over [text, head, query, key].
  struct Mask {
    int64_t heads = 1;
    std::optional<size_t> added, flags;
    Dims added_strides, flag_strides;
    Hiding hiding{};
    bool causal = false;
  };

  int64_t texts = 0, length = 0;
  bool is_transposed = false;  ///< It lists `place * texts + text` instead.
  std::vector<Flagged> flagged;
  std::vector<Fixed> fixed;
  std::vector<Picked> picked;
  std::vector<Mask> masks;
};

/// A mask hides a key if it takes its score this far down, from a query that sees another. Its weight is then 0 unless
/// the scores themselves differ by thousands.
constexpr float kHidingScore = -1e4F;

KernelPtr make_kernel(const ListRows& work, Target target);

}  // namespace stillrun::kernels
