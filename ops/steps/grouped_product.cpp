#include "ops/steps/grouped_product.h"

#include "ops/kernels/product/grouped_gemm.h"

namespace stillrun::ops {

bool GroupedProduct::operands_fit(const Step& step) const {
  if (!step.has_inputs(kEnds + 1) || !step.inputs[kRows].holds_floats(2) || step.inputs[kMatrices].rank() != 3) {
    return false;
  }
  const Shape &rows = step.inputs[kRows].shape, &matrices = step.inputs[kMatrices].shape;
  return rows[1] == matrices[1] && step.outputs[0].shape == Shape{rows[0], matrices[2]} &&
         step.inputs[kEnds].dtype == c10::kInt && step.inputs[kEnds].shape == Shape{matrices[0]};
}

bool GroupedProduct::strides_fit(const Step& step) const {
  return step.inputs[kRows].is_unit(1) && step.inputs[kEnds].is_unit(0) && step.outputs[0].is_unit(1);
}

kernels::KernelPtr GroupedProduct::lower(const Step& step, Lowering& lowering) const {
  const TensorView &rows = step.inputs[kRows], &matrices = step.inputs[kMatrices];
  const kernels::PanelLayout panels = kernels::grouped_panels(matrices.shape.dims(), matrices.strides);
  return make_kernel(kernels::GroupedGemm{rows.shape[0], rows.strides[0], step.outputs[0].strides[0], panels,
                                          lowering.encoding_of(matrices, panels)},
                     lowering.target);
}

}  // namespace stillrun::ops
