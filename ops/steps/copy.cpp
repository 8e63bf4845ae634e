#include "ops/steps/copy.h"

#include "ops/kernels/movement/movement.h"

namespace stillrun::ops {

bool Copy::operands_fit(const Step& step) const {
  return step.has_inputs(1) && step.inputs[0].shape == step.outputs[0].shape &&
         step.inputs[0].dtype == step.outputs[0].dtype;
}

kernels::KernelPtr Copy::lower(const Step& step, Lowering& lowering) const {
  const TensorView& out = step.outputs[0];
  const auto element_bytes = static_cast<int>(out.element_bytes());
  return make_kernel(kernels::Copy{out.shape.dims(), step.inputs[0].strides, out.strides, element_bytes},
                     lowering.target);
}

}  // namespace stillrun::ops
