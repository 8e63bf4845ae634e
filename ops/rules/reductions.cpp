#include "ops/rules/reductions.h"

#include "ops/aten/emit.h"
#include "ops/lowering/registry.h"

namespace stillrun::ops {
namespace {

using Kind = kernels::Reduce::Kind;

/// Which axes a reduction takes.
c10::SmallVector<bool, 8> reduced_axes(const Shape& shape, c10::IntArrayRef axes) {
  c10::SmallVector<bool, 8> reduced(shape.rank(), axes.empty());
  for (const int64_t axis : axes) {
    require(!std::exchange(reduced[shape.axis(axis)], true), kInvalid);
  }
  return reduced;
}

Shape reduced_shape(const Shape& shape, c10::IntArrayRef axes, bool keep_axes) {
  const auto reduced = reduced_axes(shape, axes);
  Dims sizes;
  for (int64_t axis = 0; axis < shape.rank(); ++axis) {
    if (!reduced[axis] || keep_axes) {
      sizes.push_back(reduced[axis] ? 1 : shape[axis]);
    }
  }
  return sizes;
}

Dims axes_of(const Call& call) {
  const c10::IValue& dim = call["dim"];
  return dim.isNone() ? Dims() : dim.isInt() ? Dims{dim.toInt()} : dim.toDimVector();
}

bool keeps_axes(const Call& call) {
  return call.has("keepdim") && call["keepdim"].toBool();
}

void by_aten(Call& call, const Shape& shape) {
  const AtenOverloads& overloads = find_overloads(call.op.name.toQualString(), *call.op.schema);
  const c10::ScalarType dtype = probe_dtype(overloads, call.arguments, call.builder);
  require(call.tensor(0).numel() > 0, kEmpty);
  call.give_contiguous(emit_aten(call.builder, overloads, call.arguments, contiguous_spec(dtype, shape)));
}

void reduce_by_aten(Call& call) {
  by_aten(call, reduced_shape(call.tensor(0).sizes(), axes_of(call), keeps_axes(call)));
}

void reduce(Call& call, Kind kind) {
  if (call.tensor(0).scalar_type() != c10::kFloat ||
      !(call["dtype"].isNone() || call["dtype"].toScalarType() == c10::kFloat)) {
    return reduce_by_aten(call);
  }
  call.give_contiguous(emit_reduction(call.builder, kind, call.floats(call[0]), axes_of(call), keeps_axes(call)));
}

/// `max` and `min` of a whole tensor, or along an axis when nothing reads the indices.
void extreme(Call& call, Kind kind) {
  require(!call.has("other"), "it compares two tensors, which has a kernel as torch.maximum or torch.minimum");
  require(call.tensor(0).scalar_type() == c10::kFloat, kNotFloat32);
  if (call.used.size() == 1) {
    return reduce(call, kind);
  }
  require(!call.used[1], "the model reads the indices");
  reduce(call, kind);
  call.give(c10::IValue());
}

void norm(Call& call) {
  const c10::IValue& order = call.has("ord") ? call["ord"] : call["p"];
  require(order.isScalar() && order.toScalar().equal(2), "the order of the norm is not given as 2");
  require(call.tensor(0).scalar_type() == c10::kFloat, kNotFloat32);
  require(call["dtype"].isNone(), "it has a dtype argument");
  reduce(call, Kind::Norm);
}

}  // namespace

TensorView emit_reduction(Builder& builder, Kind kind, const TensorView& x, c10::IntArrayRef axes, bool keep_axes) {
  const auto reduced = reduced_axes(x.shape, axes);
  Dims order;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (!reduced[axis]) {
      order.push_back(axis);
    }
  }
  std::ranges::copy_if(memory_order(x), std::back_inserter(order), [&](int64_t axis) { return reduced[axis]; });

  const Shape kept = reduced_shape(x.shape, axes, /*keep_axes=*/false);
  Dims sizes = kept.dims();
  sizes.push_back(x.numel() / kept.numel());
  const TensorView result = builder.trace.allocate(contiguous_spec(c10::kFloat, kept));
  builder.emit(Reduce(kind), {builder.reshaped(x.permute(order), sizes)}, result);
  return result.reshape(reduced_shape(x.shape, axes, keep_axes)).value();
}

void add_reduction_rules(Registry& registry) {
  registry.add({"sum"}, {Tier::Kernel, [](Call& call) { reduce(call, Kind::Sum); }});
  registry.add({"mean"}, {Tier::Kernel, [](Call& call) { reduce(call, Kind::Mean); }});
  registry.add({"amax"}, {Tier::Kernel, [](Call& call) { reduce(call, Kind::Max); }});
  registry.add({"amin"}, {Tier::Kernel, [](Call& call) { reduce(call, Kind::Min); }});
  registry.add({"max"}, {Tier::Kernel, [](Call& call) { extreme(call, Kind::Max); }});
  registry.add({"min"}, {Tier::Kernel, [](Call& call) { extreme(call, Kind::Min); }});
  registry.add({"norm", "linalg_vector_norm"}, {Tier::Kernel, norm});
  registry.add({"argmax", "argmin"}, {Tier::Aten, reduce_by_aten});
  registry.add({"cumsum"}, {Tier::Aten, [](Call& call) { by_aten(call, call.tensor(0).sizes()); }});
}

}  // namespace stillrun::ops
