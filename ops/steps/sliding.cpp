#include "ops/steps/sliding.h"

#include <ostream>

namespace stillrun::ops {

kernels::Window Sliding::window(const Step& step) const {
  const TensorView& in = step.inputs[0];
  const TensorView& out = step.outputs[0];
  return {in.shape.dims(), in.strides, out.shape.dims(), out.strides, size, stride, dilation, padding};
}

bool maps_images(const Step& step) {
  const TensorView& in = step.inputs[0];
  const TensorView& out = step.outputs[0];
  return in.rank() == 4 && out.rank() == 4 && in.shape[0] == out.shape[0];
}

std::ostream& operator<<(std::ostream& out, const Sliding& sliding) {
  for (const auto& [name, pair] : {std::pair{"size", sliding.size},
                                   {"stride", sliding.stride},
                                   {"dilation", sliding.dilation},
                                   {"padding", sliding.padding}}) {
    out << ' ' << name << '=' << pair[0] << 'x' << pair[1];
  }
  return out;
}

}  // namespace stillrun::ops
