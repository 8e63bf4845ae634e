#include <algorithm>
#include <array>

#include "ops/kernels/attention/attention_kernel.h"
#include "ops/kernels/attention/head_products.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/quantized/activation_format.h"

namespace stillrun::kernels {
namespace {

// The scores of a group of queries for so many keys take up to half of L1.
constexpr int64_t kBlockKeys = 512;

// So many groups pass over a block of keys and values while it is in L2.
constexpr int64_t kBlockGroups = 32;

/// For each head, packs the keys once. Each group of queries then takes them a block at a time through scores, weights
/// and values, with a running softmax.
template <class Products>
class PackedAttention final : public AttentionKernel {
 public:
  PackedAttention(const Attention& work, Target target)
      : AttentionKernel(work, target),
        products_(work, v_.stride(), target),
        block_keys_(
            even_piece(work.keys, kBlockKeys, work.keys > kBlockKeys ? 4 * kPanelColumns : products_.key_unit())),
        sum_stride_(round_up(work.value_depth, tiles_.lanes)) {
    const int64_t heads = work.batch * work.heads;
    const auto cycles_per_row = ceil_div(work.keys, tiles_.lanes) * ((work.depth + work.value_depth) / 2 + 16);
    const int64_t strip = products_.amx() != nullptr ? kAmxRows : kTileRows;
    tasks_ = task_count(target, heads * ceil_div(work.queries, strip),
                        static_cast<double>(heads * work.queries) * static_cast<double>(cycles_per_row));
    group_queries_ = round_up(
        lesser(work.queries, even_piece(work.queries, target.caches.l1 / 2 / block_keys_ / strip * strip, strip)),
        products_.row_unit());
    block_queries_ =
        even_piece(work.queries, group_queries_ * (work.keys > block_keys_ ? kBlockGroups : 1), group_queries_);
    strip_queries_ = strip;
    task_floats_ = k_.scratch_floats(work.keys) + v_.scratch_floats(work.keys) + products_.key_floats() +
                   products_.value_floats() + products_.row_floats(group_queries_, block_keys_) +
                   group_queries_ * block_keys_ + round_up(block_queries_ * (sum_stride_ + 2), kLineFloats);
  }

  std::string_view name() const override { return products_.amx() != nullptr ? "amx_attention" : Products::kName; }

  size_t scratch_bytes() const override { return tasks_ * task_floats_ * sizeof(float); }

  /// Its rows count over the batch and the queries.
  bool skips_rows() const override { return true; }

  /// The tasks share the strips of all heads, each of which counts by the queries of its text.
  void run(const Operands& operands) const override {
    check_picks(operands);
    int64_t total = 0;
    for (int64_t text = 0; text < work_.batch; ++text) {
      const KeyRange queries = queries_of(operands, text);
      total += work_.heads * strips_in(queries) * (queries.end - queries.begin);
    }
    for_each_task(tasks_, total, [&](int index, int64_t begin, int64_t end) {
      const AmxScope scope(products_.amx());
      Task task = task_in(reinterpret_cast<float*>(operands.scratch) + index * task_floats_);
      for (int64_t text = 0, before = 0; text < work_.batch && before < end; ++text) {
        const KeyRange queries = queries_of(operands, text);
        const int64_t strips = strips_in(queries), cost = greater(queries.end - queries.begin, 1);
        const int64_t last = lesser(ceil_div(end - before, cost), work_.heads * strips);
        for (int64_t strip = ceil_div(greater(begin - before, 0), cost), count = 0; strip < last; strip += count) {
          count = lesser(strips - strip % strips, last - strip);
          const int64_t first = queries.begin + strip % strips * strip_queries_;
          run_queries(operands, text * work_.heads + strip / strips, first,
                      lesser(first + count * strip_queries_, queries.end), task);
        }
        before += work_.heads * strips * cost;
      }
    });
  }

 private:
  /// The memory of a task, and the head that it is at.
  struct Task {
    Head head;
    float *wide_k, *wide_v;
    PackedHead packed;
    KeyRange packed_keys;  ///< Only these, with their values, have been needed.
    float* scores;
    Running running;
  };

  /// From the first that is listed to the last.
  KeyRange queries_of(const Operands& operands, int64_t text) const {
    if (!operands.rows) {
      return {0, work_.queries};
    }
    const int64_t base = text * work_.queries;
    const auto first = std::ranges::lower_bound(*operands.rows, base),
               end = std::ranges::lower_bound(*operands.rows, base + work_.queries);
    return first == end ? KeyRange{} : KeyRange{*first - base, end[-1] - base + 1};
  }

  int64_t strips_in(KeyRange queries) const { return ceil_div(queries.end - queries.begin, strip_queries_); }

  Task task_in(float* scratch) const {
    const auto take = [&](int64_t floats) { return std::exchange(scratch, scratch + floats); };
    Task task{.wide_k = take(k_.scratch_floats(work_.keys)),
              .wide_v = take(v_.scratch_floats(work_.keys)),
              .packed = {take(products_.key_floats()), take(products_.value_floats()),
                         take(products_.row_floats(group_queries_, block_keys_))},
              .scores = take(group_queries_ * block_keys_)};
    float* const sums = take(block_queries_ * sum_stride_);
    task.running = {.tops = take(block_queries_), .totals = scratch, .sums = sums, .sum_stride = sum_stride_};
    return task;
  }

  void run_queries(const Operands& operands, int64_t index, int64_t begin, int64_t end, Task& task) const {
    for (int64_t query = begin; query < end; query += block_queries_) {
      const Head before = std::exchange(task.head, head_of(operands, index, query));
      if (task.head.k != before.k || task.head.v != before.v) {
        task.packed_keys = {};
      }
      task.running.queries = lesser(block_queries_, end - query);
      const bool skips = skips_ || (can_skip_ && operands.rows);
      attend(task, skips);
      if (skips && !outweighs_hidden_keys(task.running)) {
        attend(task, /*skips=*/false);
      }
      finish(task.head, task.running);
    }
  }

  /// The rest of a cache's capacity is never touched.
  void provide(Task& task, KeyRange keys) const {
    KeyRange& packed = task.packed_keys;
    if (keys.begin < packed.begin || packed.begin == packed.end) {
      packed = {keys.begin, keys.begin};
    }
    const KeyRange rest{packed.end, lesser(round_up(keys.end, products_.key_unit()), work_.keys)};
    if (rest.begin < rest.end) {
      products_.pack(k_.read(task.head.k, rest, task.wide_k),
                     v_.read(task.head.v, rest, task.wide_v + (v_.scratch_floats(1) ? rest.begin * v_.stride() : 0)),
                     rest.begin, task.packed);
      packed.end = rest.end;
    }
  }

  void attend(Task& task, bool skips) const {
    const int64_t groups = ceil_div(task.running.queries, group_queries_);
    std::array<KeyRange, kBlockGroups> seen;
    KeyRange all{work_.keys, 0};
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = group * group_queries_;
      seen[group] = seen_keys(task.head, first, lesser(group_queries_, task.running.queries - first), skips);
      seen[group].begin -= seen[group].begin % products_.key_unit();
      all = {lesser(all.begin, seen[group].begin), greater(all.end, seen[group].end)};
    }
    provide(task, all);
    for (int64_t key = all.begin; key < all.end; key += block_keys_) {
      for (int64_t group = 0; group < groups; ++group) {
        const KeyRange keys{greater(key, seen[group].begin), lesser(key + block_keys_, seen[group].end)};
        if (keys.begin < keys.end) {
          add_keys(task, group * group_queries_, keys, keys.begin == seen[group].begin);
        }
      }
    }
  }

  /// For the group that starts at query `first` of the block.
  void add_keys(const Task& task, int64_t first, KeyRange keys, bool are_first) const {
    const Running running{task.running.tops + first, task.running.totals + first,
                          task.running.sums + first * sum_stride_, lesser(group_queries_, task.running.queries - first),
                          sum_stride_};
    const Scores scores = scores_for(task.head, first, keys, are_first, task.scores);
    products_.score({task.head.q + first * work_.q_strides[2], running.queries, work_.depth, work_.q_strides[2]},
                    task.packed, keys.begin, scores);
    loops_.weigh(scores, running);
    products_.mix(scores, task.packed, keys.begin, running);
  }

  Products products_;
  int64_t block_keys_, sum_stride_, group_queries_, block_queries_;
  int64_t strip_queries_;
  int64_t task_floats_;
  int tasks_;
};

}  // namespace

KernelPtr make_packed_attention(const Attention& work, Target target) {
  // Fewer queries or keys do not repay the rounding.
  constexpr int64_t kFewestRounded = 48;
  if (work.may_round && lesser(work.queries, work.keys) >= kFewestRounded &&
      bfloat16_pays(work.queries, work.depth, target)) {
    return std::make_unique<PackedAttention<BFloat16Products>>(work, target);
  }
  return std::make_unique<PackedAttention<FloatProducts>>(work, target);
}

}  // namespace stillrun::kernels
