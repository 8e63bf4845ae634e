// Operators that rescale each row or channel. They are pointwise programs, so they fuse with their neighbours.

#include <ATen/ops/rsqrt.h>

#include "ops/aten/dry_run.h"
#include "ops/lowering/formula.h"
#include "ops/lowering/registry.h"
#include "ops/steps/group_moments.h"

namespace stillrun::ops {
namespace {

/// A program holds a few whole rows in scratch memory, which should stay in the cache.
constexpr int64_t kMaxRow = 65536;
constexpr const char* kLongRow = "it normalises more than 65536 elements at a time";

void softmax(Call& call, std::string_view op) {
  require(call["dtype"].isNone() || call["dtype"].toScalarType() == c10::kFloat,
          "it asks for a dtype other than float32");
  require(call.tensor(0).dim() > 0, "the input has no dimensions");
  const int64_t axis = call[1].toInt();
  const TensorView rows = call.floats(call[0]).transpose(axis, -1);
  require(rows.shape[-1] <= kMaxRow, kLongRow);
  Formula formula(call.builder, rows.shape);
  const TensorView result =
      formula.store_new(formula.apply(op, {formula.load(rows)}), contiguous_spec(c10::kFloat, rows.shape));
  call.give_contiguous(result.transpose(axis, -1));
}

void normalize_rows(Call& call, std::string_view op) {
  const TensorView x = call.floats(call[0]);
  const Shape row = call["normalized_shape"].toDimVector();
  const int64_t outer_rank = x.rank() - row.rank();
  require(row.rank() > 0 && outer_rank >= 0 && row == c10::IntArrayRef(x.shape.dims()).slice(outer_rank), kInvalid);
  require(row.numel() <= kMaxRow, kLongRow);
  Dims sizes(x.shape.dims().begin(), x.shape.dims().begin() + outer_rank);
  sizes.push_back(row.numel());

  const float eps = call["eps"].isNone() ? std::numeric_limits<float>::epsilon() : to_float(call["eps"].toScalar());
  Formula formula(call.builder, sizes);
  Formula::Value value = formula.apply(op, {formula.load(call.builder.reshaped(x, sizes)), formula.constant(eps)});
  for (const auto& [name, combine] : {std::pair{"weight", "mul"}, {"bias", "add"}}) {
    if (!call[name].isNone()) {
      const TensorView factor = call.floats(call[name]);
      require(factor.shape == row, kInvalid);
      value = formula.apply(combine, {value, formula.load(call.builder.reshaped(factor, {row.numel()}))});
    }
  }
  call.give_contiguous(formula.store_new(value, contiguous_spec(c10::kFloat, sizes)).reshape(x.shape).value());
}

void rms_norm(Call& call) {
  require(call.tensor(0).is_contiguous(), kNotContiguous);
  normalize_rows(call, "rms_normalize");
}

/// With running statistics it is a scale and a shift per channel, which a product before it takes as its epilogue.
TensorView by_running_statistics(Call& call) {
  const TensorView x = call.floats(call[0]);
  const double eps = call["eps"].toDouble();
  require(x.rank() >= 2, "the input has no dimension for channels");
  require(eps > 0, "eps is not positive");
  Trace& trace = call.builder.trace;
  const auto constant = [&](const char* name) {
    return require_value(trace.constant(call.per_channel(call[name], x.shape[1])),
                         "its statistics, weight and bias are not all constants");
  };
  at::Tensor scale = at::rsqrt(constant("running_var").add(eps));
  if (!call["weight"].isNone()) {
    scale.mul_(constant("weight"));
  }
  at::Tensor shift = constant("running_mean").mul(scale).neg_();
  if (!call["bias"].isNone()) {
    shift.add_(constant("bias"));
  }
  Dims sizes(x.rank() - 1, 1);
  sizes[0] = x.shape[1];
  const TensorView scaled = apply(call.builder, "mul", {x, trace.fold(scale.view(sizes))});
  return apply(call.builder, "add", {scaled, trace.fold(shift.view(sizes))});
}

void batch_norm(Call& call) {
  require(!call["training"].toBool(), "it uses the batch's own statistics, as in training mode");
  const at::Tensor& input = call.tensor(0);
  const TensorView result = by_running_statistics(call);
  input.is_contiguous() || input.suggest_memory_format() == c10::MemoryFormat::Contiguous
      ? call.give_contiguous(result)
      : call.give(result, channels_last_spec(c10::kFloat, result.shape));
}

/// One pass finds a factor and a shift for each channel of each sample, and applying those is pointwise.
void normalize_groups(Call& call, int64_t groups) {
  Builder& builder = call.builder;
  TensorView x = call.floats(call[0]);
  const TensorSpec eager = dry_run_layout(call);
  require(x.rank() >= 2, kInvalid);
  const int64_t samples = x.shape[0], channels = x.shape[1];
  const Shape flat{samples, channels, x.numel() / samples / channels};
  if (!x.is_unit(1) || !x.reshape(flat)) {
    x = builder.copied(x, channels_last_spec(c10::kFloat, x.shape));
  }
  const TensorSpec spec = contiguous_spec(c10::kFloat, {samples, channels});
  TensorView factor = builder.trace.allocate(spec), shift = builder.trace.allocate(spec);
  builder.emit(Step(
      GroupMoments(groups, call["eps"].toDouble()),
      {x.reshape(flat).value(), call.per_channel(call["weight"], channels), call.per_channel(call["bias"], channels)},
      {factor, shift}));
  while (factor.rank() < x.rank()) {
    factor = factor.insert(2);
    shift = shift.insert(2);
  }
  Formula formula(builder, x.shape);
  const Formula::Value value =
      formula.apply("multiply_add", {formula.load(x), formula.load(factor), formula.load(shift)});
  call.give(formula.store_new(value, channels_last_spec(c10::kFloat, x.shape)), eager);
}

void native_group_norm(Call& call) {
  require(std::ranges::count(call.used.slice(1), true) == 0, "the model reads a result that serves the backward pass");
  const at::Tensor& input = call.tensor(0);
  require(input.dim() >= 2 && input.size(0) == call["N"].toInt() && input.size(1) == call["C"].toInt() &&
              call["group"].toInt() > 0,
          "N and C are not the input's first sizes");
  normalize_groups(call, call["group"].toInt());
  call.results.resize(call.used.size());
}

void instance_norm(Call& call) {
  require(call.tensor(0).dim() > 2, kInvalid);
  if (!call["use_input_stats"].toBool()) {
    const TensorView result = by_running_statistics(call);
    return call.give(result, dry_run_layout(call));
  }
  require(call["running_mean"].isNone() && call["running_var"].isNone(),
          "it updates running statistics, as in training mode");
  normalize_groups(call, call.tensor(0).size(1));
}

}  // namespace

void add_normalization_rules(Registry& registry) {
  registry.add({"softmax"}, {Tier::Kernel, [](Call& call) { softmax(call, "softmax"); }});
  registry.add({"log_softmax"}, {Tier::Kernel, [](Call& call) { softmax(call, "log_softmax"); }});
  registry.add({"layer_norm"}, {Tier::Kernel, [](Call& call) { normalize_rows(call, "standardize"); }});
  registry.add({"rms_norm"}, {Tier::Kernel, rms_norm});
  registry.add({"batch_norm"}, {Tier::Kernel, batch_norm});
  registry.add({"group_norm"}, {Tier::Kernel, [](Call& call) { normalize_groups(call, call["num_groups"].toInt()); }});
  registry.add({"native_group_norm"}, {Tier::Kernel, native_group_norm});
  registry.add({"instance_norm"}, {Tier::Kernel, instance_norm});
}

}  // namespace stillrun::ops
