#include "ops/steps/gather.h"

#include <ostream>

namespace stillrun::ops {

bool Gather::operands_fit(const Step& step) const {
  if (!step.has_inputs(kStarts + 1) || step.inputs[kTable].rank() != 2 || !step.outputs[0].holds_floats(2)) {
    return false;
  }
  const int64_t bags = step.outputs[0].shape[0];
  return step.inputs[kTable].shape[1] == step.outputs[0].shape[1] &&
         (bag_size == 0 ? step.inputs[kStarts].shape == Shape{bags}
                        : step.inputs[kIndices].shape == Shape{bags * bag_size});
}

bool Gather::strides_fit(const Step& step) const {
  return step.inputs[kTable].is_unit(1) && step.inputs[kIndices].is_unit(0) &&
         step.inputs[kStarts].is_absent_or_unit(0) && step.outputs[0].is_unit(1);
}

void Gather::print(std::ostream& out) const {
  out << (reduction == kernels::Gather::Kind::Sum ? " sum" : " mean") << " bag_size=" << bag_size;
}

kernels::KernelPtr Gather::lower(const Step& step, Lowering& lowering) const {
  const TensorView& table = step.inputs[kTable];
  const TensorView& indices = step.inputs[kIndices];
  const auto panels = kernels::PanelLayout::of_matrix(table.shape[1], table.shape[0], 1, table.strides[0]);
  const bool from_panels = bag_size == 1 && (table.dtype != c10::kFloat || lowering.is_held_in_panels(table, panels));
  return make_kernel(
      kernels::Gather{.kind = reduction,
                      .rows = table.shape[0],
                      .width = table.shape[1],
                      .row_stride = table.strides[0],
                      .indices = indices.numel(),
                      .bags = step.outputs[0].shape[0],
                      .bag_size = bag_size,
                      .out_stride = step.outputs[0].strides[0],
                      .narrow_indices = indices.dtype == c10::kInt,
                      .panels = from_panels ? std::optional(lowering.encoding_of(table, panels)) : std::nullopt},
      lowering.target);
}

}  // namespace stillrun::ops
