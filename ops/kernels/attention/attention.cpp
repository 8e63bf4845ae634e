#include <c10/util/Exception.h>

#include <algorithm>
#include <utility>

#include "ops/kernels/attention/attention_kernel.h"

namespace stillrun::kernels {
namespace {

// With fewer keys, looking for hidden ones costs more than it saves.
constexpr int64_t kFewestSkippingKeys = 128;

// A score this low is usually so far below its row's greatest that its weight is 0.
constexpr float kHidingFill = -1e3F;

Masks masks_from(Masks masks, int64_t query, int64_t key) {
  const auto move = [&](auto& mask) { mask.data += mask.data ? query * mask.query_stride + key * mask.key_stride : 0; };
  move(masks.added);
  move(masks.flags);
  return masks;
}

/// Has `count` neighbours along the batch or the heads, which share their keys, pass over them together.
void take_as_queries(Attention& work, size_t axis, int64_t count) {
  for (Dims* strides : {&work.q_strides, &work.out_strides, &work.mask_strides, &work.flag_strides}) {
    if (strides->size() > 2) {
      (*strides)[2] = std::exchange((*strides)[axis], (*strides)[axis] * count);
    }
  }
  work.queries = count;
  (axis == 0 ? work.batch : work.heads) /= count;
}

}  // namespace

AttentionKernel::AttentionKernel(const Attention& work, Target target)
    : work_(work),
      loops_(loops_for<AttentionLoops>(target.isa)),
      tiles_(loops_for<TileLoops>(target.isa)),
      k_(work.k_element, work.k_strides, work.depth, target.isa),
      v_(work.v_element, work.v_strides, work.value_depth, target.isa),
      can_skip_(work.hiding ? work.hiding->fill <= kHidingFill : work.has_mask),
      skips_(can_skip_ && work.keys >= kFewestSkippingKeys) {}

void AttentionKernel::check_picks(const Operands& operands) const {
  for (int64_t batch = 0; work_.pool_rows > 0 && batch < work_.batch; ++batch) {
    const int64_t pick = static_cast<const int64_t*>(operands.inputs[5])[batch];
    TORCH_CHECK_INDEX(pick >= -work_.pool_rows && pick < work_.pool_rows, "index ", pick,
                      " is out of bounds for dimension 0 with size ", work_.pool_rows);
  }
}

AttentionKernel::Head AttentionKernel::head_of(const Operands& operands, int64_t index, int64_t query) const {
  const int64_t batch = index / work_.heads, own = index % work_.heads;
  const auto of_query = [&](const Dims& strides) { return batch * strides[0] + own * strides[1] + query * strides[2]; };
  const int64_t pick = work_.pool_rows > 0 ? static_cast<const int64_t*>(operands.inputs[5])[batch] : batch;
  const int64_t row = pick < 0 ? pick + work_.pool_rows : pick;
  const auto of_key = [&](int input, const Dims& strides, const HeadRows& rows) {
    return static_cast<const std::byte*>(operands.inputs[input]) +
           (row * strides[0] + own / work_.heads_per_key * strides[1]) * rows.element_bytes();
  };
  Head head{.query = query,
            .q = static_cast<const float*>(operands.inputs[0]) + of_query(work_.q_strides),
            .k = of_key(1, work_.k_strides, k_),
            .v = of_key(2, work_.v_strides, v_),
            .out = static_cast<float*>(operands.outputs[0]) + of_query(work_.out_strides)};
  if (work_.has_mask) {
    head.masks.added = {static_cast<const float*>(operands.inputs[3]) + of_query(work_.mask_strides),
                        work_.mask_strides[2], work_.mask_strides[3]};
  }
  if (work_.hiding) {
    head.masks.flags = {static_cast<const uint8_t*>(operands.inputs[4]) + of_query(work_.flag_strides),
                        work_.flag_strides[2], work_.flag_strides[3]};
    head.masks.hiding = *work_.hiding;
  }
  return head;
}

KeyRange AttentionKernel::seen_keys(const Head& head, int64_t first, int64_t queries, bool skips) const {
  const int64_t keys = work_.causal ? lesser(work_.keys, head.query + first + queries) : work_.keys;
  return skips ? loops_.seen_keys(masks_from(head.masks, first, 0), queries, keys) : KeyRange{0, keys};
}

Scores AttentionKernel::scores_for(const Head& head, int64_t first, KeyRange keys, bool are_first, float* data) const {
  const int64_t count = keys.end - keys.begin;
  return {.data = data,
          .keys = count,
          .stride = round_up(count, tiles_.lanes),
          .scale = work_.scale,
          .masks = masks_from(head.masks, first, keys.begin),
          .visible = work_.causal ? head.query + first + 1 - keys.begin : count,
          .are_first = are_first};
}

bool AttentionKernel::outweighs_hidden_keys(const Running& running) const {
  const float least = (work_.hiding ? work_.hiding->fill : kHidingAddend) / 2;
  return std::none_of(running.tops, running.tops + running.queries, [&](float top) { return top < least; });
}

void AttentionKernel::finish(const Head& head, const Running& running) const {
  loops_.finish(running, head.out, work_.out_strides[2], work_.value_depth, work_.blind_gives_nan);
}

KernelPtr make_kernel(const Attention& given, Target target) {
  Attention work = given;
  const bool is_step = work.queries == 1 && !work.causal;
  if (is_step && work.pool_rows == 0 && work.heads_per_key == 1 && work.k_strides[0] == 0 && work.v_strides[0] == 0) {
    take_as_queries(work, 0, work.batch);
  } else if (is_step) {
    take_as_queries(work, 1, std::exchange(work.heads_per_key, 1));
  }
  const int64_t readers = work.queries * work.heads_per_key;
  const bool streams = readers <= 4 || (readers <= 32 && work.heads_per_key == 1 && work.keys >= 32 * readers);
  return (streams ? make_streaming_attention : make_packed_attention)(work, target);
}

}  // namespace stillrun::kernels
