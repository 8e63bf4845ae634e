#include "ops/rules/windows.h"

namespace stillrun::ops {

Windows::Triple triple_of(const c10::IValue& argument, int64_t dimensions, int64_t least) {
  const Dims values = argument.toDimVector();
  require((values.size() == 1 || std::ssize(values) == dimensions) && std::ranges::min(values) >= least,
          "a size, stride, padding or dilation is too small, or has the wrong number of values");
  require(std::ranges::max(values) <= std::numeric_limits<int32_t>::max(),
          "a size, stride, padding or dilation exceeds 32 bits");
  Windows::Triple triple{least, least, least};
  for (int64_t i = 0; i < dimensions; ++i) {
    triple[3 - dimensions + i] = values[values.size() == 1 ? 0 : i];
  }
  return triple;
}

TensorView as_volumes(const TensorView& view, int64_t dimensions) {
  require(view.rank() == dimensions + 2,
          "the input has no batch dimension, or a tensor has the wrong number of dimensions");
  return dimensions == 3 ? view : dimensions == 2 ? view.insert(2) : view.insert(2).insert(2);
}

int64_t count_outputs(const Windows& windows, int axis, int64_t inputs, bool rounds_up) {
  const int64_t stride = windows.stride[axis], padding = windows.padding[axis];
  const int64_t slack = inputs + 2 * padding - windows.dilation[axis] * (windows.size[axis] - 1) - 1;
  require(slack >= 0, "the window is larger than the padded input");
  const int64_t whole = slack / stride + 1;
  return rounds_up && slack % stride != 0 && whole * stride < inputs + padding ? whole + 1 : whole;
}

std::optional<TensorView> as_images(const TensorView& volumes) {
  const Shape& sizes = volumes.shape;
  return volumes.transpose(1, 2).reshape({sizes[0] * sizes[2], sizes[1], sizes[3], sizes[4]});
}

bool is_channels_last(const at::Tensor& tensor, int64_t dimensions) {
  return (dimensions == 1 ? tensor.unsqueeze(2) : tensor).suggest_memory_format() != c10::MemoryFormat::Contiguous;
}

void give_volumes(Call& call, TensorView volumes, int64_t dimensions, bool channels_last) {
  while (volumes.rank() > dimensions + 2) {
    volumes = volumes.select(2, 0);
  }
  channels_last ? call.give(volumes, channels_last_spec(c10::kFloat, volumes.shape)) : call.give_contiguous(volumes);
}

}  // namespace stillrun::ops
