#include "ops/steps/resampling.h"

#include <ostream>

namespace stillrun::ops {

bool Resampling::operands_fit(const Step& step) const {
  if (!step.has_inputs(1)) {
    return false;
  }
  const TensorView &in = step.inputs[0], &out = step.outputs[0];
  return in.dtype == c10::kFloat && out.dtype == c10::kFloat && in.narrow(axis, 0, taps.outputs()).shape == out.shape &&
         std::ranges::all_of(taps.sources, [&](int64_t source) { return source >= 0 && source < in.shape[axis]; });
}

bool Resampling::strides_fit(const Step& step) const {
  return step.inputs[0].is_unit(inner) && step.outputs[0].is_unit(inner);
}

void Resampling::print(std::ostream& out) const {
  out << " axis=" << axis << " taps=" << taps.sources.size();
}

kernels::KernelPtr Resampling::lower(const Step& step, Lowering& lowering) const {
  const TensorView& out = step.outputs[0];
  return make_kernel(kernels::Resampling{out.shape.dims(), step.inputs[0].strides, out.strides, axis, taps},
                     lowering.target);
}

}  // namespace stillrun::ops
