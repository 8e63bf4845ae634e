#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ops/kernels/attention/attention_kernel.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/product/strips.h"

namespace stillrun::kernels {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// So many queries do not repay transposing the keys.
constexpr int64_t kMostDottedQueries = 8;

/// Adds the softmax over some keys to that over others.
void merge(const Running& into, const Running& part) {
  for (int64_t query = 0; query < into.queries; ++query) {
    const float top = std::max(into.tops[query], part.tops[query]), base = top == -kInfinity ? 0 : top;
    const float own = std::exp(into.tops[query] - base), other = std::exp(part.tops[query] - base);
    into.tops[query] = top;
    into.totals[query] = into.totals[query] * own + part.totals[query] * other;
    for (int64_t i = query * into.sum_stride; i < (query + 1) * into.sum_stride; ++i) {
      into.sums[i] = into.sums[i] * own + part.sums[i] * other;
    }
  }
}

/// Reads each key and value once, a block at a time in L1. Where the heads do not divide among the tasks, each head's
/// keys are cut into parts, whose results are merged in their order.
class StreamingAttention final : public AttentionKernel {
 public:
  StreamingAttention(const Attention& work, Target target)
      : AttentionKernel(work, target),
        heads_(work.batch * work.heads),
        sum_stride_(round_up(work.value_depth, tiles_.lanes)),
        packs_keys_(work.queries > kMostDottedQueries),
        packs_values_(sum_stride_ != work.value_depth),
        block_keys_(even_piece(work.keys, target.caches.l1 / 2 / greater(work.depth, sum_stride_), kPanelColumns)),
        wide_floats_(greater(k_.scratch_floats(block_keys_), v_.scratch_floats(block_keys_))),
        panel_floats_(block_keys_ * greater(packs_keys_ ? work.depth : 0,
                                            packs_values_ ? round_up(work.value_depth, kPanelColumns) : 0)),
        state_floats_(round_up(work.queries * (sum_stride_ + 2), kLineFloats)),
        task_floats_(wide_floats_ + panel_floats_ + work.queries * block_keys_ + state_floats_) {
    // A cache comes from memory at about four bytes a cycle.
    const int64_t bytes = work.depth * k_.element_bytes() + work.value_depth * v_.element_bytes();
    const int64_t cycles_per_key = greater(bytes / 4, work.queries * (work.depth + work.value_depth) / tiles_.lanes);
    const int64_t most_parts = ceil_div(work.keys, 4 * kPanelColumns);
    tasks_ = task_count(target, heads_ * most_parts, static_cast<double>(heads_ * work.keys * cycles_per_key));
    parts_ = heads_ >= int64_t{8} * tasks_ ? 1 : lesser(tasks_ / std::gcd(heads_, tasks_), most_parts);
  }

  std::string_view name() const override { return "attention"; }

  size_t scratch_bytes() const override {
    return (tasks_ * task_floats_ + (parts_ > 1 ? heads_ * parts_ * state_floats_ : 0)) * sizeof(float);
  }

  void run(const Operands& operands) const override {
    check_picks(operands);
    auto* const all = reinterpret_cast<float*>(operands.scratch);
    const auto state_of_part = [&](int64_t item) {
      return state_in(all + tasks_ * task_floats_ + item * state_floats_);
    };
    for_each_task(tasks_, heads_ * parts_, [&](int task, int64_t begin, int64_t end) {
      float* const scratch = all + task * task_floats_;
      for (int64_t item = begin; item < end; ++item) {
        const Head head = head_of(operands, item / parts_, 0);
        const Running running = parts_ > 1 ? state_of_part(item) : state_in(scratch + task_floats_ - state_floats_);
        const KeyRange keys = part_of(seen_keys(head, 0, work_.queries, skips_), item % parts_);
        const bool has_next = parts_ == 1 && item + 1 < end;
        attend(head, keys, running, scratch, has_next ? head_of(operands, item + 1, 0).k : nullptr);
        if (parts_ == 1) {
          conclude(head, running, scratch);
        }
      }
    });
    for (int64_t index = 0; parts_ > 1 && index < heads_; ++index) {
      for (int64_t part = 1; part < parts_; ++part) {
        merge(state_of_part(index * parts_), state_of_part(index * parts_ + part));
      }
      conclude(head_of(operands, index, 0), state_of_part(index * parts_), all);
    }
  }

 private:
  Running state_in(float* floats) const {
    float* const tops = floats + work_.queries * sum_stride_;
    return {tops, tops + work_.queries, floats, work_.queries, sum_stride_};
  }

  KeyRange part_of(KeyRange keys, int64_t part) const {
    const int64_t size = round_up(ceil_div(keys.end - keys.begin, parts_), kPanelColumns);
    return {keys.begin + part * size, lesser(keys.begin + (part + 1) * size, keys.end)};
  }

  void conclude(const Head& head, const Running& running, float* scratch) const {
    if (skips_ && !outweighs_hidden_keys(running)) {
      attend(head, seen_keys(head, 0, work_.queries, /*skips=*/false), running, scratch);
    }
    finish(head, running);
  }

  /// It ends by fetching the first of the same keys of the next head.
  void attend(const Head& head, KeyRange keys, const Running& running, float* scratch,
              const void* next_k = nullptr) const {
    if (keys.begin >= keys.end) {
      std::fill_n(running.sums, state_floats_, 0.0F);
      std::fill_n(running.tops, work_.queries, -kInfinity);
    }
    float* const panels = scratch + wide_floats_;
    const Matrix q{head.q, work_.queries, work_.depth, work_.q_strides[2]};
    for (int64_t first = keys.begin; first < keys.end; first += block_keys_) {
      const KeyRange block{first, lesser(first + block_keys_, keys.end)};
      const Scores scores = scores_for(head, 0, block, first == keys.begin, panels + panel_floats_);
      const Matrix k = k_.read(head.k, block, scratch);
      if (packs_keys_) {
        tiles_.pack({k.data, k.columns, k.rows, 1, k.row_stride}, panels, k.columns * kPanelColumns);
        multiply_strips(tiles_, q, {panels, kPanelColumns, k.columns * kPanelColumns},
                        {scores.data, scores.stride, scores.stride});
      } else {
        const bool goes_on = block.end < keys.end || next_k == nullptr;
        const int64_t next = goes_on ? block.end : keys.begin;
        loops_.score(q, k, scores,
                     {v_.ahead(head.v, block),
                      k_.ahead(goes_on ? head.k : next_k, {next, lesser(next + block_keys_, keys.end)})});
      }
      loops_.weigh(scores, running);
      const Matrix v = v_.read(head.v, block, scratch);
      PanelView values{v.data, v.row_stride, kPanelColumns};
      if (packs_values_) {
        values = {panels, kPanelColumns, v.rows * kPanelColumns};
        tiles_.pack(v, panels, values.stride);
      }
      multiply_strips(tiles_, {scores.data, work_.queries, v.rows, scores.stride}, values,
                      {running.sums, sum_stride_, sum_stride_, !scores.are_first});
    }
  }

  int64_t heads_, sum_stride_;
  bool packs_keys_, packs_values_;
  int64_t block_keys_, wide_floats_, panel_floats_, state_floats_, task_floats_;
  int tasks_;
  int64_t parts_;
};

}  // namespace

KernelPtr make_streaming_attention(const Attention& work, Target target) {
  return std::make_unique<StreamingAttention>(work, target);
}

}  // namespace stillrun::kernels
