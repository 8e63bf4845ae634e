#include "ops/steps/attention.h"

#include <cmath>

#include "ops/lowering/registry.h"

namespace stillrun::ops {
namespace {

/// Eager's fused kernel lays out the result like the query. Its other path, for the rest, gives a contiguous one.
bool eager_fuses(const Call& call) {
  const at::Tensor& query = call.tensor(0);
  const c10::IValue& mask = call["attn_mask"];
  return query.size(-1) == call.tensor(2).size(-1) && query.stride(-1) == 1 && call.tensor(1).stride(-1) == 1 &&
         call.tensor(2).stride(-1) == 1 && (mask.isNone() || mask.toTensor().dim() == 2 || mask.toTensor().dim() == 4);
}

void scaled_dot_product_attention(Call& call) {
  const int64_t rank = call.tensor(0).dim();
  require(rank == 3 || rank == 4, "the query has neither 3 nor 4 dimensions");
  require(call["dropout_p"].toDouble() == 0, "dropout_p is not 0");
  const auto heads = [&](size_t index) {
    const TensorView view = call.builder.unit_along(call.weight(call[index]), -1);
    require(view.rank() == rank, "the query, key and value differ in their number of dimensions");
    return rank == 3 ? view.insert(0) : view;
  };
  const TensorView q = heads(0);
  const TensorView k = heads(1);
  const TensorView v = heads(2);
  require(k.shape == Shape{q.shape[0], v.shape[1], v.shape[2], q.shape[3]} && v.shape[0] == q.shape[0],
          "the query, key and value differ in a batch or head size that would have to broadcast");
  require(call["enable_gqa"].toBool() ? q.shape[1] % k.shape[1] == 0 : q.shape[1] == k.shape[1],
          "the key's heads do not match the query's");

  const bool causal = call["is_causal"].toBool();
  TensorView mask, flags;
  if (!call["attn_mask"].isNone()) {
    const at::Tensor& given = call["attn_mask"].toTensor();
    require(!causal, "it has both a mask and is_causal");
    require(given.dim() >= 2 && given.dim() <= rank, "the mask has fewer than 2 dimensions, or more than the query");
    // Only then do both of eager's paths give one layout.
    require(rank == 4 || call.tensor(0).is_contiguous(),
            "it has a mask, and a query of 3 dimensions that is not contiguous");
    const Shape scores{q.shape[0], q.shape[1], q.shape[2], k.shape[2]};
    given.scalar_type() == c10::kBool ? flags = call.builder.read(given).expand(scores)
                                      : mask = call.floats(given).expand(scores);
  }
  const float scale = call["scale"].isNone() ? static_cast<float>(1 / std::sqrt(static_cast<double>(q.shape[3])))
                                             : to_float(call["scale"].toScalar());
  const TensorView result = call.builder.trace.allocate(
      dense_spec(c10::kFloat, {q.shape[0], q.shape[1], q.shape[2], v.shape[3]}, {0, 2, 1, 3}));
  Attention attention(scale);
  attention.causal = causal;
  attention.hiding = {.when = false, .fill = -std::numeric_limits<float>::infinity()};
  call.builder.emit(attention, {q, k, v, mask, flags}, result);
  const TensorView value = rank == 3 ? result.select(0, 0) : result;
  eager_fuses(call) ? call.give(value, preserved_spec(spec_of(call.tensor(0)))) : call.give_contiguous(value);
}

}  // namespace

void add_attention_rules(Registry& registry) {
  registry.add({"scaled_dot_product_attention"}, {Tier::Kernel, scaled_dot_product_attention});
}

}  // namespace stillrun::ops
