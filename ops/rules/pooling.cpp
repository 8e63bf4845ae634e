#include "ops/aten/dry_run.h"
#include "ops/lowering/registry.h"
#include "ops/rules/reductions.h"
#include "ops/rules/resizing.h"
#include "ops/rules/windows.h"
#include "ops/steps/pool.h"

namespace stillrun::ops {
namespace {

using Kind = kernels::Pool::Kind;
using Triple = Windows::Triple;

/// Pools each slice, and then, if the window has depth, the slices: as images with a row for each.
TensorView emit_pool(Builder& builder, Kind kind, TensorView input, const Windows& windows, bool rounds_up) {
  if (!input.is_unit(1) || !as_images(input)) {
    input = builder.copied(input, channels_last_spec(c10::kFloat, input.shape));
  }
  Dims sizes = input.shape.dims();
  const auto allocate_pooled = [&](std::initializer_list<int> axes) {
    for (const int axis : axes) {
      sizes[2 + axis] = count_outputs(windows, axis, sizes[2 + axis], rounds_up);
    }
    return builder.trace.allocate(channels_last_spec(c10::kFloat, sizes));
  };
  TensorView slices = allocate_pooled({1, 2});
  builder.emit(Pool(kind, windows.along(1, 2)), {as_images(input).value()}, as_images(slices).value());
  if (windows.size[0] == 1 && windows.stride[0] == 1) {
    return slices;
  }
  TensorView result = allocate_pooled({0});
  const auto as_rows = [&](const TensorView& view) {
    return view.reshape({sizes[0], sizes[1], view.shape[2], sizes[3] * sizes[4]}).value();
  };
  const Sliding down{{windows.size[0], 1}, {windows.stride[0], 1}, {windows.dilation[0], 1}, {windows.padding[0], 0}};
  builder.emit(Pool(kind, down), {as_rows(slices)}, as_rows(result));
  return result;
}

/// In three dimensions, eager has more checks and more ways to choose a layout, so it is asked.
void give_pooled(Call& call, const TensorView& volumes, int64_t dimensions, bool channels_last) {
  dimensions == 3 ? call.give(volumes, dry_run_layout(call)) : give_volumes(call, volumes, dimensions, channels_last);
}

void pool(Call& call, int64_t dimensions) {
  const bool maximum = call.has("dilation"), rounds_up = call["ceil_mode"].toBool();
  require(call["divisor_override"].isNone(), "it has a divisor_override");
  Windows windows{triple_of(call["kernel_size"], dimensions, 1)};
  windows.stride = call["stride"].toListRef().empty() ? windows.size : triple_of(call["stride"], dimensions, 1);
  windows.padding = triple_of(call["padding"], dimensions, 0);
  const bool is_padded = windows.padding != Triple{};
  for (const int axis : {0, 1, 2}) {
    require(2 * windows.padding[axis] <= windows.size[axis], kInvalid);
  }
  if (maximum) {
    windows.dilation = triple_of(call["dilation"], dimensions, 1);
    // With both, a window may hold no pixel.
    require(windows.dilation == Triple{1, 1, 1} || !is_padded, "it has both dilation and padding");
  }
  const Kind kind = maximum                                           ? Kind::Max
                    : is_padded && call["count_include_pad"].toBool() ? Kind::PaddedMean
                                                                      : Kind::Mean;
  // A window that overhangs the padding has a divisor of its own.
  require(kind != Kind::PaddedMean || !rounds_up, "it has padding, ceil_mode and count_include_pad");
  const TensorView result =
      emit_pool(call.builder, kind, as_volumes(call.floats(call[0]), dimensions), windows, rounds_up);
  give_pooled(call, result, dimensions, !(maximum && dimensions == 1) && is_channels_last(call.tensor(0), dimensions));
}

void adaptive_avg_pool(Call& call, int64_t dimensions) {
  const TensorView input = as_volumes(call.floats(call[0]), dimensions);
  require(std::ssize(call[1].toListRef()) == dimensions, "output_size does not have one value for each dimension");
  const Triple size = triple_of(call[1], dimensions, 1);
  Windows windows;
  bool divides = true;
  for (const int axis : {0, 1, 2}) {
    windows.size[axis] = windows.stride[axis] = input.shape[2 + axis] / size[axis];
    divides = divides && input.shape[2 + axis] % size[axis] == 0;
  }
  TensorView result;
  if (size == Triple{1, 1, 1}) {
    result = emit_reduction(call.builder, kernels::Reduce::Kind::Mean, input, {2, 3, 4}, /*keep_axes=*/true);
  } else if (divides) {
    result = emit_pool(call.builder, Kind::Mean, input, windows, /*rounds_up=*/false);
  } else {
    Dims sizes{input.shape[0], input.shape[1]};
    sizes.append(size.end() - dimensions, size.end());
    result = as_volumes(emit_adaptive_mean(call.builder, call.floats(call[0]), sizes), dimensions);
  }
  give_pooled(call, result, dimensions, is_channels_last(call.tensor(0), dimensions));
}

}  // namespace

void add_pooling_rules(Registry& registry) {
  for (const int64_t dimensions : {1, 2, 3}) {
    const std::string suffix = std::to_string(dimensions) + "d";
    registry.add({"max_pool" + suffix, "avg_pool" + suffix},
                 {Tier::Kernel, [=](Call& call) { pool(call, dimensions); }});
    registry.add({"adaptive_avg_pool" + suffix},
                 {Tier::Kernel, [=](Call& call) { adaptive_avg_pool(call, dimensions); }});
  }
}

}  // namespace stillrun::ops
