#include "ops/kernels/attention/attention.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ops/kernels/attention/attention_loops.h"
#include "ops/kernels/attention/head_rows.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/product/strips.h"

namespace stillrun::kernels {
namespace {

// The scores of a group of queries for so many keys take up to half of L1.
constexpr int64_t kBlockKeys = 512;

// So many groups pass over a block of keys and values while it is in L2.
constexpr int64_t kBlockGroups = 32;

// With fewer keys, looking for hidden ones costs more than it saves.
constexpr int64_t kFewestSkippingKeys = 128;

// A score this low is usually so far below its row's greatest that its weight is 0.
constexpr float kHidingFill = -1e3F;

/// For each head, packs the keys once. Each group of queries then takes them a block at a time through scores, weights
/// and values, with a running softmax.
class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const Attention& work, Target target)
      : work_(work),
        tiles_(loops_for<TileLoops>(target.isa)),
        loops_(loops_for<AttentionLoops>(target.isa)),
        k_(work.k_element, work.k_strides, work.keys, work.depth, target.isa),
        v_(work.v_element, work.v_strides, work.keys, work.value_depth, target.isa),
        // A few queries, as in decoding, do not repay transposing the keys.
        packs_keys_(work.queries * work.heads_per_key > 4),
        // Rows of `v` that span more than L1 would collide in it.
        packs_values_(work.value_depth % tiles_.lanes != 0 ||
                      (work.queries > kTileRows && work.keys * v_.stride() > target.caches.l1)),
        skips_(work.keys >= kFewestSkippingKeys && (work.hiding ? work.hiding->fill <= kHidingFill : work.has_mask)),
        block_keys_(even_piece(work.keys, kBlockKeys, work.keys > kBlockKeys ? 4 * kPanelColumns : kPanelColumns)),
        group_queries_(
            lesser(work.queries,
                   even_piece(work.queries, target.caches.l1 / 2 / block_keys_ / kTileRows * kTileRows, kTileRows))),
        block_queries_(
            even_piece(work.queries, group_queries_ * (work.keys > block_keys_ ? kBlockGroups : 1), group_queries_)),
        blocks_per_head_(ceil_div(work.queries, block_queries_)),
        sum_stride_(round_up(work.value_depth, tiles_.lanes)),
        key_floats_(packs_keys_ ? round_up(work.keys, kPanelColumns) * work.depth : 0),
        value_floats_(packs_values_ ? round_up(work.value_depth, kPanelColumns) * work.keys : 0),
        task_floats_(k_.scratch_floats() + v_.scratch_floats() + key_floats_ + value_floats_ +
                     group_queries_ * block_keys_ + round_up(block_queries_ * (sum_stride_ + 2), kLineFloats)) {
    const auto rows = static_cast<double>(work.batch * work.heads * work.queries);
    const auto cycles_per_row = ceil_div(work.keys, tiles_.lanes) * ((work.depth + work.value_depth) / 2 + 16);
    // A step of decoding waits for its cache, which comes from memory at about a float a cycle.
    const int64_t floats = packs_keys_ ? 0 : work.batch * work.heads * work.keys * (work.depth + work.value_depth);
    tasks_ =
        task_count(target, blocks(), std::max(rows * static_cast<double>(cycles_per_row), static_cast<double>(floats)));
  }

  std::string_view name() const override { return "attention"; }

  size_t scratch_bytes() const override { return tasks_ * task_floats_ * sizeof(float); }

  void run(const Operands& operands) const override {
    for_each_task(tasks_, blocks(), [&](int task, int64_t begin, int64_t end) {
      run_blocks(operands, begin, end, reinterpret_cast<float*>(operands.scratch) + task * task_floats_);
    });
  }

 private:
  /// Some queries of one head, and all that they read and write.
  struct Block {
    int64_t query, queries;
    const float *q, *k, *v;
    const void *given_k, *given_v;
    float *wide_k, *wide_v;
    int64_t packed_keys;  ///< Only so many, with their values, have been needed and packed.
    PanelView keys, values;
    Masks masks;
    float* scores;
    Running running;
  };

  int64_t blocks() const { return work_.batch * work_.heads * blocks_per_head_; }

  void run_blocks(const Operands& operands, int64_t begin, int64_t end, float* scratch) const {
    const auto input = [&](int i) { return static_cast<const float*>(operands.inputs[i]); };
    float* const wide_k = std::exchange(scratch, scratch + k_.scratch_floats());
    float* const wide_v = std::exchange(scratch, scratch + v_.scratch_floats());
    float* const sums = scratch + key_floats_ + value_floats_ + group_queries_ * block_keys_;
    Block block{.wide_k = wide_k,
                .wide_v = wide_v,
                .keys = {scratch, kPanelColumns, work_.depth * kPanelColumns},
                .values = {scratch + key_floats_, kPanelColumns, work_.keys * kPanelColumns},
                .scores = scratch + key_floats_ + value_floats_,
                .running = {.tops = sums + block_queries_ * sum_stride_,
                            .totals = sums + block_queries_ * (sum_stride_ + 1),
                            .sums = sums,
                            .sum_stride = sum_stride_}};
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / blocks_per_head_ / work_.heads, head = index / blocks_per_head_ % work_.heads;
      block.query = index % blocks_per_head_ * block_queries_;
      block.running.queries = block.queries = lesser(block_queries_, work_.queries - block.query);
      const auto of_query = [&](const Dims& strides) {
        return batch * strides[0] + head * strides[1] + block.query * strides[2];
      };
      const auto of_key = [&](const Dims& strides) {
        return batch * strides[0] + head / work_.heads_per_key * strides[1];
      };
      block.q = input(0) + of_query(work_.q_strides);
      const void *k = k_.head(operands.inputs[1], of_key(work_.k_strides)),
                 *v = v_.head(operands.inputs[2], of_key(work_.v_strides));
      block.packed_keys = k == block.given_k && v == block.given_v ? block.packed_keys : 0;
      block.k = k_.floats(block.given_k = k, wide_k);
      block.v = v_.floats(block.given_v = v, wide_v);
      if (!packs_values_) {
        block.values = {block.v, v_.stride(), kPanelColumns};
      }
      if (work_.has_mask) {
        block.masks.added = {input(3) + of_query(work_.mask_strides), work_.mask_strides[2], work_.mask_strides[3]};
      }
      if (work_.hiding) {
        block.masks.flags = {static_cast<const uint8_t*>(operands.inputs[4]) + of_query(work_.flag_strides),
                             work_.flag_strides[2], work_.flag_strides[3]};
        block.masks.hiding = *work_.hiding;
      }

      attend(block, skips_, scratch);
      if (skips_ && !outweighs_hidden_keys(block)) {
        attend(block, /*skips=*/false, scratch);
      }
      loops_.finish(block.running, static_cast<float*>(operands.outputs[0]) + of_query(work_.out_strides),
                    work_.out_strides[2], work_.value_depth, work_.blind_gives_nan);
    }
  }

  /// A key that is hidden by a finite number has weight for a query that sees no better one.
  bool outweighs_hidden_keys(const Block& block) const {
    const float least = (work_.hiding ? work_.hiding->fill : kHidingAddend) / 2;
    return std::none_of(block.running.tops, block.running.tops + block.queries, [&](float top) { return top < least; });
  }

  static Masks masks_from(Masks masks, int64_t query, int64_t key) {
    const auto move = [&](auto& mask) {
      mask.data += mask.data ? query * mask.query_stride + key * mask.key_stride : 0;
    };
    move(masks.added);
    move(masks.flags);
    return masks;
  }

  /// The rest of a cache's capacity is never touched.
  void pack_up_to(Block& block, int64_t end, float* scratch) const {
    const int64_t first = block.packed_keys, count = lesser(round_up(end, kPanelColumns), work_.keys) - first;
    if (count <= 0) {
      return;
    }
    k_.provide(block.given_k, first, count, block.wide_k);
    v_.provide(block.given_v, first, count, block.wide_v);
    if (packs_keys_) {
      tiles_.pack({block.k + first * k_.stride(), work_.depth, count, 1, k_.stride()}, scratch + first * work_.depth,
                  block.keys.stride);
    }
    if (packs_values_) {
      tiles_.pack({block.v + first * v_.stride(), count, work_.value_depth, v_.stride(), 1},
                  scratch + key_floats_ + first * kPanelColumns, block.values.stride);
    }
    block.packed_keys += count;
  }

  void attend(Block& block, bool skips, float* scratch) const {
    const int64_t groups = ceil_div(block.queries, group_queries_);
    std::array<KeyRange, kBlockGroups> seen;
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = group * group_queries_, queries = lesser(group_queries_, block.queries - first);
      const int64_t keys = work_.causal ? lesser(work_.keys, block.query + first + queries) : work_.keys;
      seen[group] = skips ? loops_.seen_keys(masks_from(block.masks, first, 0), queries, keys) : KeyRange{0, keys};
      seen[group].begin -= seen[group].begin % kPanelColumns;
      pack_up_to(block, seen[group].end, scratch);
    }
    for (int64_t key = 0; key < work_.keys; key += block_keys_) {
      for (int64_t group = 0; group < groups; ++group) {
        const KeyRange keys{greater(key, seen[group].begin), lesser(key + block_keys_, seen[group].end)};
        if (keys.begin < keys.end) {
          add_keys(block, group * group_queries_, keys, keys.begin == seen[group].begin);
        }
      }
    }
  }

  /// For the group that starts at query `first` of the block.
  void add_keys(const Block& block, int64_t first, KeyRange keys, bool are_first) const {
    const int64_t queries = lesser(group_queries_, block.queries - first), count = keys.end - keys.begin;
    const Running running{block.running.tops + first, block.running.totals + first,
                          block.running.sums + first * sum_stride_, queries, sum_stride_};
    const Scores scores{.data = block.scores,
                        .keys = count,
                        .stride = round_up(count, tiles_.lanes),
                        .scale = work_.scale,
                        .masks = masks_from(block.masks, first, keys.begin),
                        .visible = work_.causal ? block.query + first + 1 - keys.begin : count,
                        .are_first = are_first};
    const Matrix q{block.q + first * work_.q_strides[2], queries, work_.depth, work_.q_strides[2]};
    if (packs_keys_) {
      multiply_strips(tiles_, q, {block.keys.data + keys.begin * work_.depth, block.keys.step, block.keys.stride},
                      {scores.data, scores.stride, scores.stride});
    } else {
      score_by_dots(q, block.k + keys.begin * k_.stride(), block.v + keys.begin * v_.stride(), scores);
    }
    loops_.weigh(scores, running);
    multiply_strips(tiles_, {scores.data, queries, count, scores.stride},
                    {block.values.data + keys.begin * block.values.step, block.values.step, block.values.stride},
                    {running.sums, sum_stride_, sum_stride_, !are_first});
  }

  void score_by_dots(const Matrix& q, const float* k, const float* v, const Scores& scores) const {
    loops_.score(q, {k, scores.keys, work_.depth, k_.stride()}, {v, scores.keys, work_.value_depth, v_.stride()},
                 scores);
  }

  Attention work_;
  const TileLoops& tiles_;
  const AttentionLoops& loops_;
  HeadRows k_, v_;
  bool packs_keys_, packs_values_, skips_;
  int64_t block_keys_, group_queries_, block_queries_, blocks_per_head_;
  int64_t sum_stride_, key_floats_, value_floats_, task_floats_;
  int tasks_;
};

/// The heads that share their keys then pass over them together.
Attention with_heads_as_queries(Attention work) {
  for (Dims* strides : {&work.q_strides, &work.out_strides, &work.mask_strides, &work.flag_strides}) {
    if (strides->size() > 2) {
      (*strides)[2] = std::exchange((*strides)[1], (*strides)[1] * work.heads_per_key);
    }
  }
  work.queries = std::exchange(work.heads_per_key, 1);
  work.heads /= work.queries;
  return work;
}

}  // namespace

KernelPtr make_kernel(const Attention& work, Target target) {
  return std::make_unique<AttentionKernel>(work.queries == 1 && !work.causal ? with_heads_as_queries(work) : work,
                                           target);
}

}  // namespace stillrun::kernels
