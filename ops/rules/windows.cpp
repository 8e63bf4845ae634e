// Convolution and pooling in one or two dimensions. Their results lie channels-last, whatever eager's layout.

#include "ops/registry.h"
#include "ops/rules/reductions.h"
#include "ops/steps/convolution.h"
#include "ops/steps/pool.h"

namespace stillrun::ops {
namespace {

using Pair = kernels::Window::Pair;
using PoolKind = kernels::Pool::Kind;

/// A batch of signals is a batch of images one pixel high.
TensorView as_images(const TensorView& view, int64_t dimensions) {
  require(view.rank() == dimensions + 2,
          "the input has no batch dimension, or a tensor has the wrong number of dimensions");
  return dimensions == 1 ? view.insert(2) : view;
}

/// An argument with a value for each dimension, none below `least`, which is also the value for a missing height.
Pair pair_of(const c10::IValue& argument, int64_t dimensions, int64_t least) {
  const Dims values = argument.toDimVector();
  require((values.size() == 1 || std::ssize(values) == dimensions) && std::ranges::min(values) >= least,
          "a size, stride, padding or dilation is too small, or has the wrong number of values");
  require(std::ranges::max(values) <= std::numeric_limits<int32_t>::max(),
          "a size, stride, padding or dilation exceeds 32 bits");
  return {dimensions == 1 ? least : values.front(), values.back()};
}

TensorView allocate_images(Call& call, const TensorView& input, int64_t channels, const Sliding& sliding) {
  const bool rounds_up = call.has("ceil_mode") && call["ceil_mode"].toBool();
  Dims sizes{input.shape[0], channels};
  for (const int axis : {0, 1}) {
    const int64_t slack =
        input.shape[2 + axis] + 2 * sliding.padding[axis] - sliding.dilation[axis] * (sliding.size[axis] - 1) - 1;
    require(slack >= 0, "the window is larger than the padded input");
    const int64_t whole = slack / sliding.stride[axis] + 1;
    const bool overhangs = rounds_up && slack % sliding.stride[axis] != 0 &&
                           whole * sliding.stride[axis] < input.shape[2 + axis] + sliding.padding[axis];
    sizes.push_back(overhangs ? whole + 1 : whole);
  }
  return call.builder.trace.allocate(channels_last_spec(c10::kFloat, sizes));
}

bool is_channels_last(const at::Tensor& tensor, int64_t dimensions) {
  return (dimensions == 1 ? tensor.unsqueeze(2) : tensor).suggest_memory_format() == c10::MemoryFormat::ChannelsLast;
}

void give_images(Call& call, const TensorView& images, int64_t dimensions, bool channels_last) {
  const TensorView result = dimensions == 1 ? images.select(2, 0) : images;
  channels_last ? call.give(result, channels_last_spec(c10::kFloat, result.shape)) : call.give_contiguous(result);
}

Pair padding_of(const Call& call, const Sliding& sliding, int64_t dimensions) {
  if (!call["padding"].isString()) {
    return pair_of(call["padding"], dimensions, 0);
  }
  if (call["padding"].toStringRef() == "valid") {
    return {0, 0};
  }
  const Pair total{sliding.dilation[0] * (sliding.size[0] - 1), sliding.dilation[1] * (sliding.size[1] - 1)};
  require(call["padding"].toStringRef() == "same" && sliding.stride == Pair{1, 1}, kInvalid);
  require(total[0] % 2 == 0 && total[1] % 2 == 0, "padding='same' pads one side more than the other");
  return {total[0] / 2, total[1] / 2};
}

void convolution(Call& call, int64_t dimensions) {
  require(dimensions == 1 || dimensions == 2, "it is neither a 1-D nor a 2-D convolution");
  if (call.has("transposed")) {
    require(!call["transposed"].toBool(), "it is a transposed convolution");
    require(pair_of(call["output_padding"], dimensions, 0) == Pair{0, 0}, "it has an output_padding");
  }
  const TensorView input = as_images(call.floats(call[0]), dimensions);
  const TensorView weight = as_images(call.floats(call[1]), dimensions);
  const int64_t groups = call["groups"].toInt();
  require(call.builder.is_constant(call.tensor(1)), "the weight is not a constant");
  require(groups > 0 && weight.shape[0] % groups == 0 && weight.shape[1] * groups == input.shape[1], kInvalid);

  Sliding sliding{{weight.shape[2], weight.shape[3]},
                  pair_of(call["stride"], dimensions, 1),
                  pair_of(call["dilation"], dimensions, 1)};
  sliding.padding = padding_of(call, sliding, dimensions);
  const TensorView bias = call.per_channel(call["bias"], weight.shape[0]);
  const TensorView result = allocate_images(call, input, weight.shape[0], sliding);
  call.builder.emit(Convolution(sliding, groups), {input, weight, TensorView(), bias, TensorView()}, result);
  // Eager makes a signal contiguous first.
  give_images(call, result, dimensions,
              ((dimensions == 2 || call.tensor(0).is_contiguous()) && is_channels_last(call.tensor(0), dimensions)) ||
                  is_channels_last(call.tensor(1), dimensions));
}

std::optional<kernels::PanelLayout> panels(const c10::FunctionSchema& schema, const Stack& arguments, size_t input,
                                           const at::Tensor& constant) {
  const c10::IValue& groups = arguments[schema.argumentIndexWithName("groups").value()];
  const std::optional<int> transposed = schema.argumentIndexWithName("transposed");
  if (input != 1 || (constant.dim() != 3 && constant.dim() != 4) || !groups.isInt() || groups.toInt() < 1 ||
      constant.size(0) % groups.toInt() != 0 || (transposed && arguments[*transposed] != c10::IValue(false))) {
    return std::nullopt;
  }
  const TensorView filters = as_images({spec_of(constant)}, constant.dim() - 2);
  const Shape& sizes = filters.shape;
  const Dims& strides = filters.strides;
  const kernels::PanelLayout layout{
      groups.toInt(), sizes[0] / groups.toInt(), sizes[2], sizes[3], sizes[1], strides[0], strides[2], strides[3],
      strides[1]};
  const bool is_depthwise = layout.columns == 1 && layout.inputs == 1;
  return is_depthwise ? std::nullopt : std::optional(layout.canonical());
}

TensorView emit_pool(Call& call, PoolKind kind, const TensorView& input, const Sliding& sliding) {
  TensorView result = allocate_images(call, input, input.shape[1], sliding);
  call.builder.emit(Pool(kind, sliding), {call.builder.unit_along(input, 1)}, result);
  return result;
}

void pool(Call& call, int64_t dimensions) {
  const bool maximum = call.has("dilation");
  require(call["divisor_override"].isNone(), "it has a divisor_override");
  // A window that overhangs the padding has a divisor of its own.
  require(maximum || !call["ceil_mode"].toBool() || !call["count_include_pad"].toBool(),
          "it has both ceil_mode and count_include_pad");
  Sliding sliding{pair_of(call["kernel_size"], dimensions, 1)};
  sliding.stride = call["stride"].toListRef().empty() ? sliding.size : pair_of(call["stride"], dimensions, 1);
  sliding.padding = pair_of(call["padding"], dimensions, 0);
  require(2 * sliding.padding[0] <= sliding.size[0] && 2 * sliding.padding[1] <= sliding.size[1], kInvalid);
  if (maximum) {
    sliding.dilation = pair_of(call["dilation"], dimensions, 1);
    // With both, a window may hold no pixel.
    require(sliding.dilation == Pair{1, 1} || sliding.padding == Pair{0, 0}, "it has both dilation and padding");
  }
  const PoolKind kind = maximum                              ? PoolKind::Max
                        : call["count_include_pad"].toBool() ? PoolKind::PaddedMean
                                                             : PoolKind::Mean;
  const TensorView result = emit_pool(call, kind, as_images(call.floats(call[0]), dimensions), sliding);
  give_images(call, result, dimensions, !(maximum && dimensions == 1) && is_channels_last(call.tensor(0), dimensions));
}

void adaptive_avg_pool(Call& call, int64_t dimensions) {
  const TensorView input = as_images(call.floats(call[0]), dimensions);
  require(std::ssize(call[1].toListRef()) == dimensions, "output_size does not have one value for each dimension");
  const Pair size = pair_of(call[1], dimensions, 1);
  require(input.shape[2] % size[0] == 0 && input.shape[3] % size[1] == 0,
          "the output's size does not divide the input's");
  const Pair window{input.shape[2] / size[0], input.shape[3] / size[1]};
  const TensorView result =
      size == Pair{1, 1} ? emit_reduction(call.builder, kernels::Reduce::Kind::Mean, input, {2, 3}, /*keep_axes=*/true)
                         : emit_pool(call, PoolKind::Mean, input, {window, window});
  give_images(call, result, dimensions, is_channels_last(call.tensor(0), dimensions));
}

}  // namespace

void add_window_rules(Registry& registry) {
  registry.add({"convolution", "_convolution", "_convolution_mode"},
               packing([](Call& call) { convolution(call, call.tensor(1).dim() - 2); }, panels));
  for (const int64_t dimensions : {1, 2}) {
    const std::string suffix = std::to_string(dimensions) + "d";
    registry.add({"conv" + suffix}, packing([=](Call& call) { convolution(call, dimensions); }, panels));
    registry.add({"max_pool" + suffix, "avg_pool" + suffix},
                 {Tier::Kernel, [=](Call& call) { pool(call, dimensions); }});
    registry.add({"adaptive_avg_pool" + suffix},
                 {Tier::Kernel, [=](Call& call) { adaptive_avg_pool(call, dimensions); }});
  }
}

}  // namespace stillrun::ops
