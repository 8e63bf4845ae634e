// Operators that pad, shift, flip, shuffle or repeat. Each is a few copies, which keep the input's real layout.

#include <set>

#include "ops/aten/dry_run.h"
#include "ops/lowering/registry.h"
#include "ops/rules/indexing.h"

namespace stillrun::ops {
namespace {

TensorView source_of(Call& call) {
  require(call.tensor(0).dim() > 0, "the input has no dimensions");
  require(call.tensor(0).numel() > 0, kEmpty);
  return call.builder.read(call.tensor(0));
}

TensorView allocate_like(Call& call, const TensorView& source, const Shape& shape) {
  return call.builder.trace.allocate(dense_spec(source.dtype, shape, memory_order(preserved_spec(source))));
}

Picks picks_along(int64_t axis, int64_t count, c10::function_ref<int64_t(int64_t)> position) {
  Picks picks{axis, std::vector<int64_t>(count)};
  for (int64_t i = 0; i < count; ++i) {
    picks.positions[i] = position(i);
  }
  return picks;
}

/// What is added before and after each axis.
using Margins = c10::SmallVector<std::array<int64_t, 2>, 5>;

/// Makes a border of `axis`, which starts at position `first` of the source and spans the margins of earlier axes.
using MakeBorder =
    c10::function_ref<void(const TensorView& border, const Margins& margins, int64_t axis, int64_t first)>;

TensorView padded(Call& call, const TensorView& source, MakeBorder make_border) {
  const Dims amounts = call[1].toDimVector();
  require(amounts.size() % 2 == 0 && std::ssize(amounts) <= 2 * source.rank(), kInvalid);
  require(std::ranges::all_of(amounts, [](int64_t n) { return n >= 0; }), "some padding is negative");
  Margins margins(source.rank(), {0, 0});
  Dims sizes = source.shape.dims();
  for (size_t i = 0; i < amounts.size(); ++i) {
    const size_t axis = sizes.size() - 1 - i / 2;
    margins[axis][i % 2] = amounts[i];
    require(!__builtin_add_overflow(sizes[axis], amounts[i], &sizes[axis]), kTooLarge);
  }
  TensorView whole = allocate_like(call, source, sizes), inside = whole;
  for (int64_t axis = source.rank(); axis-- > 0;) {
    const auto [before, after] = margins[axis];
    for (const auto& [first, count] : {std::pair(-before, before), {source.shape[axis], after}}) {
      if (count > 0) {
        make_border(inside.narrow(axis, before + first, count), margins, axis, first);
      }
    }
    inside = inside.narrow(axis, before, source.shape[axis]);
  }
  call.builder.copy(source, inside);
  return whole;
}

void pad_with_constant(Call& call) {
  const at::Tensor& self = call.tensor(0);
  const TensorView source = call.builder.read(self);
  const TensorView number =
      call.builder.trace.fold(to_tensor(call["value"].isNone() ? 0 : call["value"].toScalar(), source.dtype));
  const TensorView whole = padded(call, source, [&](const TensorView& border, const Margins&, int64_t, int64_t) {
    call.builder.copy(number.expand(border.shape), border);
  });
  if (whole.shape == source.shape) {  // Then eager clones.
    return call.give(whole, preserved_spec(spec_of(self)));
  }
  self.suggest_memory_format() == c10::MemoryFormat::Contiguous
      ? call.give_contiguous(whole)
      : call.give(whole, channels_last_spec(whole.dtype, whole.shape));
}

/// The position in an axis of that size whose element appears at `at`, which may lie outside.
int64_t position_for(std::string_view mode, int64_t at, int64_t size) {
  return mode == "reflect"     ? size - 1 - std::abs(size - 1 - std::abs(at))
         : mode == "replicate" ? std::clamp<int64_t>(at, 0, size - 1)
                               : (at + size) % size;
}

void pad_from_inside(Call& call, std::string_view mode) {
  const TensorView source = source_of(call);
  const TensorSpec eager = dry_run_layout(call);
  const auto make_border = [&](const TensorView& border, const Margins& margins, int64_t last, int64_t first) {
    std::vector<Picks> picks;
    for (int64_t axis = 0; axis <= last; ++axis) {
      const int64_t start = axis == last ? first : -margins[axis][0];
      if (axis == last || border.shape[axis] != source.shape[axis]) {
        picks.push_back(picks_along(axis, border.shape[axis],
                                    [&](int64_t i) { return position_for(mode, start + i, source.shape[axis]); }));
      }
    }
    emit_picks(call.builder, source, picks, border);
  };
  call.give(padded(call, source, make_border), eager);
}

void pad(Call& call) {
  const std::string& mode = call["mode"].toStringRef();
  mode == "constant" ? pad_with_constant(call) : pad_from_inside(call, mode);
}

/// Copies the two parts of the first of the axes, each rolled along the others.
void copy_rolled(Builder& builder, const TensorView& from, const TensorView& to, c10::IntArrayRef axes,
                 c10::IntArrayRef shifts) {
  if (axes.empty()) {
    return builder.copy(from, to);
  }
  const int64_t axis = axes[0], size = from.shape[axis], shift = (shifts[0] % size + size) % size;
  for (const auto& [source, target, count] :
       {std::array<int64_t, 3>{0, shift, size - shift}, {size - shift, 0, shift}}) {
    if (count > 0) {
      copy_rolled(builder, from.narrow(axis, source, count), to.narrow(axis, target, count), axes.slice(1),
                  shifts.slice(1));
    }
  }
}

void roll(Call& call) {
  const TensorView source = source_of(call);
  const TensorSpec eager = dry_run_layout(call);
  const Dims axes = call["dims"].toDimVector();
  std::set<int64_t> distinct;
  std::ranges::for_each(axes, [&](int64_t axis) { distinct.insert(source.shape.axis(axis)); });
  require(!axes.empty() && axes.size() <= 4 && distinct.size() == axes.size(),
          "it does not name one to four different dimensions");
  const TensorView out = allocate_like(call, source, source.shape);
  copy_rolled(call.builder, source, out, axes, call["shifts"].toDimVector());
  call.give(out, eager);
}

void flip(Call& call) {
  const TensorView source = source_of(call);
  const TensorSpec eager = dry_run_layout(call);
  std::vector<Picks> picks;
  for (const int64_t axis : call["dims"].toDimVector()) {
    const int64_t size = source.shape[axis];
    picks.push_back(picks_along(source.shape.axis(axis), size, [&](int64_t i) { return size - 1 - i; }));
  }
  const TensorView out = allocate_like(call, source, source.shape);
  emit_picks(call.builder, source, picks, out);
  call.give(out, eager);
}

/// Cuts an axis in two, of which the second has that size.
TensorView split(TensorView view, int64_t axis, int64_t inner) {
  axis = view.shape.axis(axis);
  const int64_t stride = view.strides[axis];
  view = view.narrow(axis, 0, view.shape[axis] / inner);
  view.strides[axis] *= inner;
  return view.insert(axis + 1, inner, stride);
}

/// Both give the axes channel, row and column within a block, and then the block's y and x.
TensorView blocks_in_channels(const TensorView& view, int64_t factor) {
  return split(split(view, -3, factor), -4, factor);
}

TensorView blocks_in_pixels(const TensorView& view, int64_t factor) {
  return split(split(view, -1, factor), -3, factor).transpose(-4, -3).transpose(-2, -1).transpose(-3, -2);
}

void shuffle_pixels(Call& call, bool to_pixels) {
  const TensorView source = source_of(call);
  const TensorSpec eager = dry_run_layout(call);
  const int64_t factor = call[1].toInt();
  const TensorView out = allocate_like(call, source, eager.shape);
  to_pixels ? call.builder.copy(blocks_in_channels(source, factor), blocks_in_pixels(out, factor))
            : call.builder.copy(blocks_in_pixels(source, factor), blocks_in_channels(out, factor));
  call.give(out, eager);
}

void repeat(Call& call) {
  TensorView source = source_of(call);
  const TensorSpec eager = dry_run_layout(call);
  while (source.rank() < eager.rank()) {
    source = source.insert(0);
  }
  const TensorView out = allocate_like(call, source, eager.shape);
  TensorView tiles = out;
  for (int64_t axis = out.rank(); axis-- > 0;) {
    tiles = split(tiles, axis, source.shape[axis]);
    source = source.insert(axis, tiles.shape[axis]);
  }
  call.builder.copy(source, tiles);
  call.give(out, eager);
}

}  // namespace

void add_rearranging_rules(Registry& registry) {
  registry.add({"pad"}, {Tier::Kernel, pad});
  registry.add({"constant_pad_nd"}, {Tier::Kernel, pad_with_constant});
  registry.add({"reflection_pad1d", "reflection_pad2d", "reflection_pad3d"},
               {Tier::Kernel, [](Call& call) { pad_from_inside(call, "reflect"); }});
  registry.add({"replication_pad1d", "replication_pad2d", "replication_pad3d"},
               {Tier::Kernel, [](Call& call) { pad_from_inside(call, "replicate"); }});
  registry.add({"roll"}, {Tier::Kernel, roll});
  registry.add({"flip"}, {Tier::Kernel, flip});
  registry.add({"pixel_shuffle"}, {Tier::Kernel, [](Call& call) { shuffle_pixels(call, /*to_pixels=*/true); }});
  registry.add({"pixel_unshuffle"}, {Tier::Kernel, [](Call& call) { shuffle_pixels(call, /*to_pixels=*/false); }});
  registry.add({"repeat", "tile"}, {Tier::Kernel, repeat});
}

}  // namespace stillrun::ops
