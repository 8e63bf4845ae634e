#pragma once

#include "ops/kernels/product/tile.h"

namespace stillrun::kernels {

/// A score whose flag, a bool, is `when` gives way to `fill`.
struct Hiding {
  bool when;
  float fill;
};

/// Something that each query has for each key.
template <class T>
struct ByKey {
  const T* data;  ///< Null if absent.
  int64_t query_stride, key_stride;
};

struct Masks {
  ByKey<float> added;
  ByKey<uint8_t> flags;
  Hiding hiding;
};

/// A mask that adds this or less hides a key from any query that sees another.
constexpr float kHidingAddend = -1e30F;

/// The softmax of some queries so far: the greatest score, the total of the weights relative to that, and the sum of
/// the values under those weights, in rows of whole vectors.
struct Running {
  float *tops, *totals, *sums;
  int64_t queries, sum_stride;
};

/// The scores of those queries for some keys, in rows that are padded to whole vectors.
struct Scores {
  float* data;
  int64_t keys, stride;
  float scale;
  Masks masks;
  int64_t visible;  ///< The keys that the first query sees. Each later one sees one more.
  bool are_first;
};

struct KeyRange {
  int64_t begin, end;
};

/// Rows to fetch, in bytes.
struct RowsAhead {
  const char* data;
  int64_t count, stride, bytes;
};

struct AttentionLoops {
  /// Scales and masks the scores and turns them into weights, in place. The running state is rescaled to match.
  void (*weigh)(const Scores& scores, const Running& running);

  /// Divides the sums by their totals. A total of 0 gives zeros, or NaN if asked.
  void (*finish)(const Running& running, float* out, int64_t out_stride, int64_t columns, bool blind_gives_nan);

  /// Leaves out the vectors of keys, at both ends, that are hidden from all the queries. One vector always remains.
  KeyRange (*seen_keys)(const Masks& masks, int64_t queries, int64_t keys);

  /// The products of a few queries with keys that are not packed. With each key it fetches a row ahead.
  void (*score)(const Matrix& queries, const Matrix& keys, const Scores& scores, const RowsAhead (&ahead)[2]);
};

}  // namespace stillrun::kernels
