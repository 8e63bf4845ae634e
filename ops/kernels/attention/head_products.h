#pragma once

// The two products of attention on the packed keys and values of one head: in float32, or in bfloat16.

#include "ops/kernels/attention/attention.h"
#include "ops/kernels/attention/bfloat16_loops.h"
#include "ops/kernels/product/strips.h"
#include "ops/kernels/quantized/amx.h"

namespace stillrun::kernels {

/// The memory of one task.
struct PackedHead {
  float *keys, *values;
  float* rows;                ///< For the rounded rows of a left operand.
  const float* plain_values;  ///< Those that are read where they lie, from key 0 on.
};

class FloatProducts {
 public:
  static constexpr char kName[] = "attention";

  /// The rows of the values lie `value_stride` apart.
  FloatProducts(const Attention& work, int64_t value_stride, Target target)
      : tiles_(loops_for<TileLoops>(target.isa)),
        keys_(work.keys),
        depth_(work.depth),
        value_depth_(work.value_depth),
        value_stride_(value_stride),
        // Rows that span more than L1 would collide in it.
        packs_values_(value_depth_ % tiles_.lanes != 0 ||
                      (work.queries > kTileRows && keys_ * value_stride > target.caches.l1)) {}

  static const AmxLoops* amx() { return nullptr; }

  /// Ranges of keys start at multiples of the one, and rows are written in multiples of the other.
  static int64_t key_unit() { return kPanelColumns; }
  static int64_t row_unit() { return 1; }

  int64_t key_floats() const { return round_up(keys_, kPanelColumns) * depth_; }
  int64_t value_floats() const { return packs_values_ ? round_up(value_depth_, kPanelColumns) * keys_ : 0; }
  static int64_t row_floats(int64_t /*queries*/, int64_t /*keys*/) { return 0; }

  /// `k` and `v` have the rows from key `first` on.
  void pack(const Matrix& k, const Matrix& v, int64_t first, PackedHead& head) const {
    tiles_.pack({k.data, depth_, k.rows, 1, k.row_stride}, head.keys + first * depth_, depth_ * kPanelColumns);
    if (packs_values_) {
      tiles_.pack(v, head.values + first * kPanelColumns, keys_ * kPanelColumns);
    }
    head.plain_values = v.data - first * value_stride_;
  }

  void score(const Matrix& q, const PackedHead& head, int64_t first, const Scores& scores) const {
    multiply_strips(tiles_, q, {head.keys + first * depth_, kPanelColumns, depth_ * kPanelColumns},
                    {scores.data, scores.stride, scores.stride});
  }

  void mix(const Scores& scores, const PackedHead& head, int64_t first, const Running& running) const {
    multiply_strips(tiles_, {scores.data, running.queries, scores.keys, scores.stride},
                    packs_values_ ? PanelView{head.values + first * kPanelColumns, kPanelColumns, keys_ * kPanelColumns}
                                  : PanelView{head.plain_values + first * value_stride_, value_stride_, kPanelColumns},
                    {running.sums, running.sum_stride, running.sum_stride, !scores.are_first});
  }

 private:
  const TileLoops& tiles_;
  int64_t keys_, depth_, value_depth_, value_stride_;
  bool packs_values_;
};

/// A word holds two features of a key, or one feature of two values.
class BFloat16Products {
 public:
  static constexpr char kName[] = "bfloat16_attention";

  BFloat16Products(const Attention& work, int64_t /*value_stride*/, Target target)
      : tiles_(loops_for<TileLoops>(target.isa)),
        loops_(loops_for<BFloat16Loops>(target.isa)),
        amx_(amx_for(work.queries, work.depth / 2, target)),
        multiply_(amx_ != nullptr ? amx_->multiply_bfloat16 : loops_.multiply),
        word_unit_(amx_ != nullptr ? kAmxSide : 1),
        words_(round_up(ceil_div(work.depth, 2), word_unit_)),
        keys_(round_up(work.keys, key_unit())),
        value_depth_(work.value_depth) {}

  const AmxLoops* amx() const { return amx_; }

  int64_t key_unit() const { return greater(2 * word_unit_, kPanelColumns); }
  int64_t row_unit() const { return word_unit_; }

  int64_t key_floats() const { return keys_ * words_; }
  int64_t value_floats() const { return round_up(value_depth_, kPanelColumns) * keys_ / 2; }
  int64_t row_floats(int64_t queries, int64_t keys) const {
    return round_up(greater(queries, kPanelColumns) * greater(words_, round_up(keys, key_unit()) / 2), kLineFloats);
  }

  void pack(const Matrix& k, const Matrix& v, int64_t first, const PackedHead& head) const {
    for (int64_t key = 0; key < k.rows; key += kPanelColumns) {
      const int64_t count = lesser(kPanelColumns, k.rows - key);
      loops_.round_rows({k.data + key * k.row_stride, count, k.columns, k.row_stride}, head.rows, words_);
      tiles_.pack({head.rows, words_, count, 1, words_}, head.keys + (first + key) * words_, 0);
    }
    loops_.pair_rows(v, round_up(v.rows, key_unit()) / 2, head.values + first / 2 * kPanelColumns, value_panel());
  }

  void score(const Matrix& q, const PackedHead& head, int64_t first, const Scores& scores) const {
    loops_.round_rows(q, head.rows, words_);
    multiply_({head.rows, q.rows, words_, head.keys + first * words_, scores.stride, words_ * kPanelColumns, words_,
               scores.data, scores.stride});
  }

  void mix(const Scores& scores, const PackedHead& head, int64_t first, const Running& running) const {
    const int64_t words = round_up(ceil_div(scores.keys, 2), word_unit_);
    loops_.round_rows({scores.data, running.queries, scores.keys, scores.stride}, head.rows, words);
    multiply_({head.rows, running.queries, words, head.values + first / 2 * kPanelColumns, running.sum_stride,
               value_panel(), words, running.sums, running.sum_stride, !scores.are_first});
  }

 private:
  int64_t value_panel() const { return keys_ / 2 * kPanelColumns; }

  const TileLoops& tiles_;
  const BFloat16Loops& loops_;
  const AmxLoops* amx_;
  void (*multiply_)(const WordProduct&);
  int64_t word_unit_, words_, keys_, value_depth_;
};

}  // namespace stillrun::kernels
