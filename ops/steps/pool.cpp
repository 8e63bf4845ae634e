#include "ops/steps/pool.h"

#include <ostream>

namespace stillrun::ops {

bool Pool::operands_fit(const Step& step) const {
  return step.has_inputs(1) && maps_images(step) && step.inputs[0].shape[1] == step.outputs[0].shape[1];
}

bool Pool::strides_fit(const Step& step) const {
  return step.inputs[0].is_unit(1) && step.outputs[0].is_unit(1);
}

void Pool::print(std::ostream& out) const {
  using enum kernels::Pool::Kind;
  out << (reduction == Max ? " max" : reduction == Mean ? " mean" : " padded_mean") << sliding;
}

kernels::KernelPtr Pool::lower(const Step& step, Lowering& lowering) const {
  return make_kernel(kernels::Pool{reduction, sliding.window(step)}, lowering.target);
}

}  // namespace stillrun::ops
