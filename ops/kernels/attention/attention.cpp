#include "ops/kernels/attention/attention.h"

#include <algorithm>
#include <utility>

#include "ops/kernels/attention/attention_loops.h"
#include "ops/kernels/integers.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/product/dot.h"

namespace stillrun::kernels {
namespace {

constexpr Finish kPlainStore;

// The scores of a block of queries take half of L1, unless one strip of them is already larger.
constexpr int64_t kScoreFloats = 4096;

// Rows of `v` that span more than L1 would collide in it.
constexpr int64_t kInPlaceFloats = 8192;

/// The right operand of a product, as the tiles read it.
struct Panels {
  const float* data;
  int64_t step, stride;
};

/// For each head, packs the keys once, and then takes a block of queries at a time through scores, softmax and values.
class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const Attention& work, Target target)
      : work_(work),
        tiles_(loops_for<TileLoops>(target.isa)),
        dots_(loops_for<DotLoops>(target.isa).dots),
        softmax_(loops_for<AttentionLoops>(target.isa).softmax),
        // One or two queries, as in decoding, do not repay transposing the keys.
        packs_keys_(work.queries * work.heads_per_key > 2),
        packs_values_(work.value_depth % tiles_.lanes != 0 ||
                      (work.queries > kTileRows && work.keys * work.v_strides[2] > kInPlaceFloats)),
        block_queries_(std::min(work.queries, even_piece(work.queries, kScoreFloats / work.keys, kTileRows))),
        blocks_per_head_(ceil_div(work.queries, block_queries_)),
        key_floats_(packs_keys_ ? round_up(round_up(work.keys, kPanelColumns) * work.depth, kLineFloats) : 0),
        value_floats_(packs_values_ ? round_up(round_up(work.value_depth, kPanelColumns) * work.keys, kLineFloats) : 0),
        task_floats_(key_floats_ + value_floats_ + block_queries_ * round_up(work.keys, kLineFloats)) {
    const auto rows = static_cast<double>(work.batch * work.heads * work.queries);
    const auto cycles_per_row = ceil_div(work.keys, tiles_.lanes) * ((work.depth + work.value_depth) / 2 + 16);
    tasks_ = task_count(target, blocks(), rows * static_cast<double>(cycles_per_row));
  }

  std::string_view name() const override { return "attention"; }
  size_t scratch_bytes() const override { return tasks_ * task_floats_ * sizeof(float); }

  void run(const Operands& operands) const override {
    for_each_task(tasks_, blocks(), [&](int task, int64_t begin, int64_t end) {
      run_blocks(operands, begin, end, reinterpret_cast<float*>(operands.scratch) + task * task_floats_);
    });
  }

 private:
  int64_t blocks() const { return work_.batch * work_.heads * blocks_per_head_; }

  void run_blocks(const Operands& operands, int64_t begin, int64_t end, float* scratch) const {
    const auto input = [&](int i) { return static_cast<const float*>(operands.inputs[i]); };
    const float *packed_k = nullptr, *packed_v = nullptr;
    const Panels keys{scratch, kPanelColumns, work_.depth * kPanelColumns};
    Panels values{scratch + key_floats_, kPanelColumns, work_.keys * kPanelColumns};

    for (int64_t block = begin; block < end; ++block) {
      const int64_t batch = block / blocks_per_head_ / work_.heads, head = block / blocks_per_head_ % work_.heads;
      const int64_t query = block % blocks_per_head_ * block_queries_;
      const auto of_query = [&](const Dims& strides) {
        return batch * strides[0] + head * strides[1] + query * strides[2];
      };
      const auto of_key = [&](const Dims& strides) {
        return batch * strides[0] + head / work_.heads_per_key * strides[1];
      };
      const float* q = input(0) + of_query(work_.q_strides);
      const float* k = input(1) + of_key(work_.k_strides);
      const float* v = input(2) + of_key(work_.v_strides);

      if (packs_keys_ && std::exchange(packed_k, k) != k) {
        tiles_.pack({k, work_.depth, work_.keys, 1, work_.k_strides[2]}, scratch, keys.stride);
      }
      if (!packs_values_) {
        values = {v, work_.v_strides[2], kPanelColumns};
      } else if (std::exchange(packed_v, v) != v) {
        tiles_.pack({v, work_.keys, work_.value_depth, work_.v_strides[2], 1}, scratch + key_floats_, values.stride);
      }

      Scores scores = scores_from(query, scratch + key_floats_ + value_floats_);
      if (work_.has_mask) {
        scores.mask = input(3) + of_query(work_.mask_strides);
        scores.mask_query_stride = work_.mask_strides[2];
        scores.mask_key_stride = work_.mask_strides[3];
      }
      if (packs_keys_) {
        multiply({q, scores.queries, work_.depth, work_.q_strides[2]}, keys, scores.stride,
                 {scores.data, scores.stride});
      } else {
        score_by_dots(q, k, scores);
      }
      softmax_(scores);
      multiply({scores.data, scores.queries, scores.keys, scores.stride}, values, work_.value_depth,
               {static_cast<float*>(operands.outputs[0]) + of_query(work_.out_strides), work_.out_strides[2]});
    }
  }

  /// Leaves out the keys that no query of the block sees.
  Scores scores_from(int64_t query, float* data) const {
    const int64_t queries = std::min(block_queries_, work_.queries - query);
    const int64_t keys = work_.causal ? std::min(work_.keys, query + queries) : work_.keys;
    return {.data = data,
            .queries = queries,
            .keys = keys,
            .stride = round_up(keys, tiles_.lanes),
            .scale = work_.scale,
            .visible = work_.causal ? query + 1 : keys,
            .blind_gives_nan = work_.blind_gives_nan};
  }

  void score_by_dots(const float* q, const float* k, const Scores& scores) const {
    for (int64_t i = 0; i < scores.queries; ++i) {
      dots_({.count = scores.keys,
             .depth = work_.depth,
             .a = {q + i * work_.q_strides[2], 0},
             .b = {k, work_.k_strides[2]},
             .out = {scores.data + i * scores.stride, 1},
             .finish = &kPlainStore});
    }
  }

  void multiply(const Matrix& a, Panels b, int64_t columns, Strided<float> out) const {
    const Segment segment{.a_offset = 0, .b_offset = 0, .depth = a.columns};
    Strip strip;
    strip.addend[0] = nullptr;
    strip.begin = 0;
    strip.end = columns;
    strip.segments = &segment;
    strip.segment_count = 1;
    strip.b = b.data;
    strip.b_step = b.step;
    strip.panel_stride = b.stride;
    strip.finish = &kPlainStore;
    for (int64_t row = 0; row < a.rows;) {
      const int64_t height = strip_height(a.rows - row);
      for (int64_t i = 0; i < height; ++i, ++row) {
        strip.a[i] = a.data + row * a.row_stride;
        strip.out[i] = out.data + row * out.stride;
      }
      tiles_.multiply[height](strip);
    }
  }

  Attention work_;
  const TileLoops& tiles_;
  void (*dots_)(const Dots&);
  void (*softmax_)(const Scores&);
  bool packs_keys_, packs_values_;
  int64_t block_queries_, blocks_per_head_;
  int64_t key_floats_, value_floats_, task_floats_;
  int tasks_;
};

}  // namespace

KernelPtr make_kernel(const Attention& work, Target target) {
  return std::make_unique<AttentionKernel>(work, target);
}

}  // namespace stillrun::kernels
