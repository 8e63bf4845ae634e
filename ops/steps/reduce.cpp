#include "ops/steps/reduce.h"

#include <ostream>

namespace stillrun::ops {

bool Reduce::operands_fit(const Step& step) const {
  return step.has_inputs(1) && step.inputs[0].holds_floats(step.outputs[0].rank() + 1) &&
         step.outputs[0].dtype == c10::kFloat && step.inputs[0].select(-1, 0).shape == step.outputs[0].shape;
}

void Reduce::print(std::ostream& out) const {
  using enum kernels::Reduce::Kind;
  for (const auto& [known, name] :
       {std::pair{Sum, "sum"}, {Mean, "mean"}, {Max, "max"}, {Min, "min"}, {Norm, "norm"}}) {
    if (reduction == known) {
      out << ' ' << name;
    }
  }
}

kernels::KernelPtr Reduce::lower(const Step& step, Lowering& lowering) const {
  const TensorView& in = step.inputs[0];
  const TensorView& out = step.outputs[0];
  return make_kernel(
      kernels::Reduce{reduction, out.shape.dims(), in.select(-1, 0).strides, out.strides, in.shape[-1], in.stride(-1)},
      lowering.target);
}

}  // namespace stillrun::ops
