#include "ops/steps/convolution.h"

#include <ostream>

namespace stillrun::ops {

bool Convolution::operands_fit(const Step& step) const {
  return Contraction::operands_fit(step) && maps_images(step) &&
         step.inputs[kRight].shape ==
             Shape{step.outputs[0].shape[1], step.inputs[kLeft].shape[1] / groups, sliding.size[0], sliding.size[1]};
}

void Convolution::print(std::ostream& out) const {
  Contraction::print(out << sliding << " groups=" << groups << (transposed ? " transposed" : ""));
}

kernels::KernelPtr Convolution::lower(const Step& step, Lowering& lowering) const {
  return make_kernel(kernels::Convolution{sliding.window(step), groups, step.inputs[kRight].strides,
                                          lower_epilogue(step), transposed, lowering.allows_winograd},
                     lowering.target);
}

}  // namespace stillrun::ops
