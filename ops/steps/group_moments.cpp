#include "ops/steps/group_moments.h"

#include <ostream>

#include "ops/kernels/reduction/group_moments.h"

namespace stillrun::ops {

bool GroupMoments::operands_fit(const Step& step) const {
  if (step.inputs.size() != kBias + 1 || step.outputs.size() != 2 || !step.inputs[kSamples].holds_floats(3)) {
    return false;
  }
  const Shape& in = step.inputs[kSamples].shape;
  const auto is_per_channel = [&](const TensorView& view) { return !view.present() || view.shape == Shape{in[1]}; };
  return in[1] % groups == 0 && is_per_channel(step.inputs[kWeight]) && is_per_channel(step.inputs[kBias]) &&
         std::ranges::all_of(step.outputs, [&](const TensorView& view) {
           return view.shape == Shape{in[0], in[1]};
         });
}

bool GroupMoments::strides_fit(const Step& step) const {
  return step.inputs[kSamples].is_unit(1) && step.inputs[kWeight].is_absent_or_unit(0) &&
         step.inputs[kBias].is_absent_or_unit(0) && std::ranges::all_of(step.outputs, &TensorView::is_contiguous);
}

void GroupMoments::print(std::ostream& out) const {
  out << " groups=" << groups << " epsilon=" << epsilon;
}

kernels::KernelPtr GroupMoments::lower(const Step& step, Lowering& lowering) const {
  const TensorView& in = step.inputs[kSamples];
  return make_kernel(
      kernels::GroupMoments{in.shape[0], in.shape[1], in.shape[2], in.strides[0], in.strides[2], groups, epsilon},
      lowering.target);
}

}  // namespace stillrun::ops
