// Operators that read or write elements at the positions that other tensors hold.

#include "ops/rules/indexing.h"

#include <ATen/ops/tensor.h>

#include "ops/aten/dry_run.h"
#include "ops/lowering/formula.h"
#include "ops/lowering/registry.h"
#include "ops/steps/indexing.h"

namespace stillrun::ops {
namespace {

using Mode = Indexing::Mode;
using Convention = Indexing::Convention;

/// With its table, source, output and scratch, a step has at most 8 entries in the value table.
constexpr size_t kMostIndices = 4;

/// Which elements of a table a call moves, and in what shape.
struct Selection {
  Convention convention;
  Shape shape;
  Dims table_axes, indexed_axes;
  Step::Inputs indices;
};

TensorView indices_of(Call& call, const c10::IValue& value) {
  require(value.isTensor(), kOtherOverload);
  const TensorView view = call.builder.read(value.toTensor());
  require(view.dtype == c10::kLong || view.dtype == c10::kInt, "the indices are neither int64 nor int32");
  require(view.numel() > 0, kEmpty);
  return view;
}

Selection along_axis(Call& call, Convention convention) {
  const Shape table = call.tensor(0).sizes();
  require(table.rank() > 0, "the input has no dimensions");
  const int64_t axis = table.axis(call["dim"].toInt());
  Selection selection{convention, table, identity_order(table.rank()), {axis}, {indices_of(call, call["index"])}};
  selection.table_axes[axis] = -1;
  return selection;
}

/// A vector of positions picks whole slices.
Selection slices(Call& call) {
  Selection selection = along_axis(call, Convention::Select);
  TensorView& index = selection.indices[0];
  Dims sizes(selection.shape.rank(), 1), moved = selection.shape.dims();
  sizes[selection.indexed_axes[0]] = moved[selection.indexed_axes[0]] = index.numel();
  index = call.builder.reshaped(index, sizes);
  selection.shape = moved;
  return selection;
}

/// Each element has a position of its own.
Selection elements(Call& call) {
  Selection selection = along_axis(call, Convention::Gather);
  require(selection.indices[0].rank() == selection.shape.rank(), "the index has no dimensions");
  selection.shape = selection.indices[0].shape;
  return selection;
}

/// As in `x[:, i, j]`. The indices broadcast to one shape, which replaces their axes if those are adjacent, and
/// comes first if not.
Selection subscripts(Call& call) {
  require(call[1].isList(), kOtherOverload);
  const Shape table = call.tensor(0).sizes();
  const c10::ArrayRef<c10::IValue> given = call[1].toListRef();
  Selection selection{Convention::Python};
  Shape joint;
  Dims sizes;
  for (int64_t axis = 0; axis < table.rank(); ++axis) {
    if (axis < std::ssize(given) && !given[axis].isNone()) {
      selection.indexed_axes.push_back(axis);
      selection.indices.push_back(indices_of(call, given[axis]));
      joint = require_value(broadcast(joint, selection.indices.back().shape), kInvalid);
    } else {
      selection.table_axes.push_back(axis);
      sizes.push_back(table[axis]);
    }
  }
  const Dims& axes = selection.indexed_axes;
  require(!axes.empty() && axes.size() <= kMostIndices, "it has no index, or more than four");
  const int64_t place = axes.back() - axes.front() < std::ssize(axes) ? axes.front() : 0;
  for (TensorView& index : selection.indices) {
    for (int64_t axis = place; axis < std::ssize(sizes); ++axis) {
      index = index.insert(index.rank());
    }
  }
  sizes.insert(sizes.begin() + place, joint.dims().begin(), joint.dims().end());
  selection.table_axes.insert(selection.table_axes.begin() + place, joint.rank(), -1);
  selection.shape = sizes;
  return selection;
}

void emit(Builder& builder, Mode mode, const Selection& selection, const TensorView& table, const TensorView& source,
          const TensorView& out) {
  require(table.numel() > 0 && selection.shape.numel() > 0, kEmpty);
  Step::Inputs inputs{table, source};
  for (const TensorView& index : selection.indices) {
    inputs.push_back(index.expand(selection.shape));
  }
  builder.emit(Indexing(mode, selection.convention, selection.table_axes, selection.indexed_axes), inputs, out);
}

template <Selection (*kSelect)(Call&)>
void read(Call& call) {
  const Selection selection = kSelect(call);
  const TensorSpec eager = dry_run_layout(call);
  const TensorView table = call.builder.read(call.tensor(0));
  // An axis along which the table's elements are adjacent stays so, and whole runs are moved.
  Dims order = memory_order(eager);
  std::ranges::stable_partition(order, [&](int64_t axis) {
    const int64_t of_table = selection.table_axes[axis];
    return of_table < 0 || table.shape[of_table] < 8 || table.stride(of_table) != 1;
  });
  const TensorView out = call.builder.trace.allocate(dense_spec(table.dtype, selection.shape, order));
  emit(call.builder, Mode::Read, selection, table, {}, out);
  call.give(out, eager);
}

/// `source` makes what is written, in the selection's shape.
void write(Call& call, Mode mode, const Selection& selection, c10::function_ref<TensorView()> source) {
  require(mode != Mode::Add || call.tensor(0).scalar_type() == c10::kFloat, kNotFloat32);
  const TensorSpec eager = dry_run_layout(call);
  const TensorView values = source(), table = call.builder.read(call.tensor(0));
  require(values.dtype == table.dtype, kMixedDtypes);
  const auto is_apart = [&](const TensorView& view) {
    return !call.builder.trace.shares_storage(view.buffer, table.buffer);
  };
  require(!call.op.access[0].written || (is_apart(values) && std::ranges::all_of(selection.indices, is_apart)),
          "it writes to a tensor that may overlap another of its arguments");
  const TensorView out = call.builder.trace.allocate(preserved_spec(table));
  emit(call.builder, mode, selection, table, values, out);
  call.op.access[0].written ? call.give_in_place(out) : call.give(out, eager);
}

void write_slices(Call& call, Mode mode) {
  const Selection selection = slices(call);
  write(call, mode, selection, [&] {
    TensorView source = call.builder.read(call.tensor(3));
    require(source.shape == selection.shape, "the source has no dimensions");
    if (!call.has("alpha") || call["alpha"].toScalar().equal(1)) {
      return source;
    }
    return apply(call.builder, "mul",
                 {source, call.builder.trace.fold(to_tensor(to_real(call["alpha"]), c10::kFloat))});
  });
}

void scatter(Call& call, Mode mode) {
  const Selection selection = elements(call);
  write(call, mode, selection, [&] {
    if (!call[3].isTensor()) {
      return call.builder.trace.fold(to_tensor(call[3].toScalar(), call.tensor(0).scalar_type()))
          .expand(selection.shape);
    }
    TensorView source = call.builder.read(call.tensor(3));
    require(source.rank() == selection.shape.rank(), "the source has no dimensions");
    source.shape = selection.shape;  // It may be larger than the index.
    return source;
  });
}

void scatter_with_reduction(Call& call) {
  const std::string_view reduction = call.has("reduce") ? std::string_view(call["reduce"].toStringRef()) : "";
  require(reduction.empty() || reduction == "add" || (reduction == "sum" && call["include_self"] == c10::IValue(true)),
          "it reduces by something other than adding to the input");
  scatter(call, reduction.empty() ? Mode::Write : Mode::Add);
}

void index_put(Call& call) {
  const Selection selection = subscripts(call);
  write(call, call["accumulate"].toBool() ? Mode::Add : Mode::Write, selection,
        [&] { return call.builder.read(call.tensor(2)).expand(selection.shape); });
}

}  // namespace

void emit_picks(Builder& builder, const TensorView& table, c10::ArrayRef<Picks> picks, const TensorView& out) {
  require(picks.size() <= kMostIndices, "it rearranges more than four dimensions");
  Selection selection{Convention::Select, out.shape, identity_order(out.rank())};
  for (const auto& [axis, positions] : picks) {
    Dims sizes(out.rank(), 1);
    sizes[axis] = std::ssize(positions);
    selection.table_axes[axis] = -1;
    selection.indexed_axes.push_back(axis);
    selection.indices.push_back(builder.trace.fold(at::tensor(positions).view(sizes)));
  }
  emit(builder, Mode::Read, selection, table, {}, out);
}

void add_indexing_rules(Registry& registry) {
  registry.add({"index", "_unsafe_index"}, {Tier::Kernel, read<subscripts>});
  registry.add({"index_select"}, {Tier::Kernel, read<slices>});
  registry.add({"gather"}, {Tier::Kernel, read<elements>});
  registry.add({"index_put", "index_put_"}, {Tier::Kernel, index_put});
  registry.add({"index_copy", "index_copy_"}, {Tier::Kernel, [](Call& call) { write_slices(call, Mode::Write); }});
  registry.add({"index_add", "index_add_"}, {Tier::Kernel, [](Call& call) { write_slices(call, Mode::Add); }});
  registry.add({"scatter", "scatter_", "scatter_reduce", "scatter_reduce_"}, {Tier::Kernel, scatter_with_reduction});
  registry.add({"scatter_add", "scatter_add_"}, {Tier::Kernel, [](Call& call) { scatter(call, Mode::Add); }});
}

}  // namespace stillrun::ops
