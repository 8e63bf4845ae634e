#include "ops/steps/product.h"

#include <ostream>

#include "ops/kernels/quantized/quantized_gemm.h"
#include "ops/steps/blas.h"
#include "ops/trace/trace.h"

namespace stillrun::ops {

bool Product::operands_fit(const Step& step) const {
  if (!Contraction::operands_fit(step) || step.outputs[0].rank() < 2) {
    return false;
  }
  const TensorView& out = step.outputs[0];
  const int64_t depth = step.inputs[kLeft].shape[-1];
  return step.inputs[kLeft].shape == out.narrow(-1, 0, depth).shape &&
         step.inputs[kRight].shape == out.narrow(-2, 0, depth).shape &&
         (!blas || (epilogue.is_linear() && !step.inputs[kScale].present()));
}

bool Product::strides_fit(const Step& step) const {
  return Contraction::strides_fit(step) && (blas || step.inputs[kLeft].is_unit(-1));
}

void Product::print(std::ostream& out) const {
  Contraction::print(out << (blas ? " blas" : ""));
}

kernels::Gemm Product::as_gemm(const Step& step, const Trace& trace) const {
  const TensorView& left = step.inputs[kLeft];
  const TensorView& right = step.inputs[kRight];
  const TensorView& out = step.outputs[0];
  return {out.shape.dims(),          left.shape[-1],      left.strides, right.strides, out.strides,
          is_packable(right, trace), lower_epilogue(step)};
}

std::optional<kernels::PanelLayout> Product::panels_for_quantized(const Step& step, const Trace& trace) const {
  const kernels::Gemm work = as_gemm(step, trace);
  const bool can =
      !blas && work.constant_b && work.sizes.back() >= kernels::kFewestPanelColumns && can_take_quantized(work);
  return can ? std::optional(panels_of(work)) : std::nullopt;
}

kernels::KernelPtr Product::lower(const Step& step, Lowering& lowering) const {
  if (blas) {
    return make_blas_kernel(step, lowering.headers);
  }
  kernels::Gemm work = as_gemm(step, lowering.trace);
  if (work.constant_b) {
    work.encoding = lowering.encoding_of(step.inputs[kRight], panels_of(work));
  }
  return formats.left ? make_quantized_kernel(work, formats, lowering.target) : make_kernel(work, lowering.target);
}

bool is_packable(const TensorView& right, const Trace& trace) {
  for (int64_t axis = 0; axis < right.rank() - 2; ++axis) {
    if (right.shape[axis] > 1 && right.strides[axis] != 0) {
      return false;
    }
  }
  return trace.buffer(right).is_constant() && right.step == 0;
}

}  // namespace stillrun::ops
