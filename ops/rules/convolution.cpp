#include "ops/steps/convolution.h"

#include "ops/kernels/convolution/window_loops.h"
#include "ops/lowering/registry.h"
#include "ops/rules/windows.h"

namespace stillrun::ops {
namespace {

using Triple = Windows::Triple;

/// Each phase of a transposed convolution's stride is a kernel of its own.
constexpr int64_t kMostPhases = 1024;

bool is_transposed(const c10::FunctionSchema& schema, const Stack& arguments) {
  const std::optional<int> flag = schema.argumentIndexWithName("transposed");
  return flag ? arguments[*flag] != c10::IValue(false) : schema.name().starts_with("aten::conv_transpose");
}

/// The filters of a 2-D convolution, outputs first. The depth of a 3-D one's joins its inputs, if strides allow.
std::optional<TensorView> as_filters(const TensorView& weight, bool transposed) {
  const TensorView volumes = as_volumes(weight, weight.rank() - 2).transpose(0, transposed ? 1 : 0);
  const Shape& sizes = volumes.shape;
  return volumes.reshape({sizes[0], sizes[1] * sizes[2], sizes[3], sizes[4]});
}

Triple padding_of(const Call& call, const Windows& windows, int64_t dimensions) {
  if (!call["padding"].isString()) {
    return triple_of(call["padding"], dimensions, 0);
  }
  Triple padding{};
  if (call["padding"].toStringRef() == "valid") {
    return padding;
  }
  require(call["padding"].toStringRef() == "same" && windows.stride == Triple{1, 1, 1}, kInvalid);
  for (const int axis : {0, 1, 2}) {
    const int64_t total = windows.dilation[axis] * (windows.size[axis] - 1);
    require(total % 2 == 0, "padding='same' pads one side more than the other");
    padding[axis] = total / 2;
  }
  return padding;
}

Triple count_transposed_outputs(const Call& call, const Windows& windows, const Shape& input, int64_t dimensions) {
  const Triple extra = triple_of(call["output_padding"], dimensions, 0);
  require(dimensions < 3 && call["groups"].toInt() == 1, "it is transposed, and has three dimensions or groups");
  require(windows.stride[1] * windows.stride[2] <= kMostPhases, "it is transposed, with a stride of over 1024 pixels");
  Triple outputs{};
  for (const int axis : {0, 1, 2}) {
    outputs[axis] = (input[2 + axis] - 1) * windows.stride[axis] - 2 * windows.padding[axis] +
                    windows.dilation[axis] * (windows.size[axis] - 1) + extra[axis] + 1;
    require(outputs[axis] > 0 && extra[axis] < std::max(windows.stride[axis], windows.dilation[axis]), kInvalid);
  }
  return outputs;
}

/// A 3-D convolution is a 2-D one of images that have, for each channel, the slices under the window's depth.
TensorView stack_slices(Builder& builder, const TensorView& input, const Windows& windows, int64_t outputs) {
  const Shape& in = input.shape;
  const int64_t taps = windows.size[0], stride = windows.stride[0];
  if (const auto images = as_images(input); images && taps == 1 && stride == 1 && outputs == in[2]) {
    return *images;
  }
  const TensorView stacked =
      builder.trace.allocate(dense_spec(c10::kFloat, {in[0], in[1], outputs, in[3], in[4], taps}, {0, 2, 3, 4, 1, 5}));
  const TensorView zero = builder.trace.fold(to_tensor(0, c10::kFloat));
  const kernels::WindowAxis depth{in[2], taps, stride, windows.dilation[0], windows.padding[0]};
  // Outputs that have the same taps inside the input go together.
  for (int64_t first = 0, count = 1; first < outputs; first += std::exchange(count, 1)) {
    const auto inside = [&](int64_t output) {
      const auto [begin, end] = kernels::taps_inside(depth, output);
      return std::pair(std::min(begin, taps), std::min(end, taps));
    };
    const auto [begin, end] = inside(first);
    while (first + count < outputs && inside(first + count) == inside(first)) {
      ++count;
    }
    const TensorView part = stacked.narrow(2, first, count);
    for (const TensorView& border : {part.narrow(5, 0, begin), part.narrow(5, end, taps - end)}) {
      builder.copy(zero.expand(border.shape), border);
    }
    TensorView slices = input.narrow(2, kernels::first_tap(depth, first) + begin * depth.dilation, count);
    slices.strides[2] *= stride;
    builder.copy(slices.insert(5, end - begin, depth.dilation * input.strides[2]), part.narrow(5, begin, end - begin));
  }
  return stacked.permute({0, 2, 1, 5, 3, 4}).reshape({in[0] * outputs, in[1] * taps, in[3], in[4]}).value();
}

void convolution(Call& call, int64_t dimensions) {
  require(dimensions >= 1 && dimensions <= 3, kInvalid);
  const bool transposed = is_transposed(*call.op.schema, call.arguments);
  const TensorView input = as_volumes(call.floats(call[0]), dimensions);
  const Shape weight = as_volumes(call.weight(call[1]), dimensions).transpose(0, transposed ? 1 : 0).shape;
  require(call.builder.is_constant(call.tensor(1)), "the weight is not a constant");
  const TensorView filters =
      require_value(as_filters(call.weight(call[1]), transposed), "the weight is not contiguous");

  Windows windows{{weight[2], weight[3], weight[4]},
                  triple_of(call["stride"], dimensions, 1),
                  triple_of(call["dilation"], dimensions, 1)};
  windows.padding = padding_of(call, windows, dimensions);
  Triple outputs{};
  if (transposed) {
    outputs = count_transposed_outputs(call, windows, input.shape, dimensions);
  } else {
    require(!call.has("output_padding") || triple_of(call["output_padding"], dimensions, 0) == Triple{},
            "it has an output_padding");
    std::ranges::transform(std::array{0, 1, 2}, outputs.begin(),
                           [&](int axis) { return count_outputs(windows, axis, input.shape[2 + axis]); });
  }
  const int64_t groups = call["groups"].toInt();
  require(groups > 0 && weight[0] % groups == 0 && weight[1] * groups == input.shape[1], kInvalid);
  require(weight[2] == 1 || groups == 1 || weight[0] / groups >= 4,
          "it has three dimensions, and groups of under four outputs");
  require(windows.padding[0] <= 64, "it pads the depth by more than 64");

  const TensorView bias = call.per_channel(call["bias"], weight[0]);
  const TensorView images = stack_slices(call.builder, input, windows, outputs[0]);
  const TensorView result = call.builder.trace.allocate(
      channels_last_spec(c10::kFloat, {input.shape[0], weight[0], outputs[0], outputs[1], outputs[2]}));
  Convolution work(windows.along(1, 2), groups);
  work.transposed = transposed;
  call.builder.emit(work, {images, filters, TensorView(), bias, TensorView()}, as_images(result).value());

  // Eager makes a signal contiguous first.
  const bool looks_channels_last =
      ((dimensions > 1 || call.tensor(0).is_contiguous()) && is_channels_last(call.tensor(0), dimensions)) ||
      is_channels_last(call.tensor(1), dimensions);
  require(dimensions < 3 || !looks_channels_last, "it has three dimensions, and a tensor is channels-last");
  give_volumes(call, result, dimensions, looks_channels_last);
}

std::optional<kernels::PanelLayout> panels(const c10::FunctionSchema& schema, const Stack& arguments, size_t input,
                                           const at::Tensor& constant) {
  const c10::IValue& groups = arguments[schema.argumentIndexWithName("groups").value()];
  const bool transposed = is_transposed(schema, arguments);
  if (input != 1 || constant.dim() < 3 || constant.dim() > (transposed ? 4 : 5) || !groups.isInt() ||
      groups.toInt() < 1 || (transposed ? groups.toInt() > 1 : constant.size(0) % groups.toInt() != 0)) {
    return std::nullopt;
  }
  const std::optional<TensorView> filters = as_filters({spec_of(constant)}, transposed);
  if (!filters) {
    return std::nullopt;
  }
  const Shape& sizes = filters->shape;
  const Dims& strides = filters->strides;
  const kernels::PanelLayout layout{
      groups.toInt(), sizes[0] / groups.toInt(), sizes[2], sizes[3], sizes[1], strides[0], strides[2], strides[3],
      strides[1]};
  return is_depthwise(layout) && !transposed ? std::nullopt : std::optional(layout.canonical());
}

}  // namespace

void add_convolution_rules(Registry& registry) {
  registry.add({"convolution", "_convolution", "_convolution_mode"},
               packing([](Call& call) { convolution(call, call.tensor(1).dim() - 2); }, panels));
  for (const int64_t dimensions : {1, 2, 3}) {
    const std::string suffix = std::to_string(dimensions) + "d";
    registry.add({"conv" + suffix, "conv_transpose" + suffix},
                 packing([=](Call& call) { convolution(call, dimensions); }, panels));
  }
}

}  // namespace stillrun::ops
