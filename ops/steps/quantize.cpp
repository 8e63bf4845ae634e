#include "ops/steps/quantize.h"

#include <ostream>

#include "ops/tensor/layout.h"
#include "ops/trace.h"

namespace stillrun::ops {

bool Quantize::operands_fit(const Step& step) const {
  return step.has_inputs(1) && step.inputs[0].dtype == c10::kFloat && step.inputs[0].shape == step.outputs[0].shape &&
         step.inputs[0].shape[coding.by_image ? 1 : -1] == coding.width;
}

bool Quantize::strides_fit(const Step& step) const {
  return same_layout(step.outputs[0], codes_spec(coding, step.inputs[0].shape));
}

void Quantize::print(std::ostream& out) const {
  out << " group=" << coding.group << (coding.by_image ? " by_image" : "") << (coding.range ? " fixed" : "");
}

kernels::KernelPtr Quantize::lower(const Step& step, Lowering& lowering) const {
  const TensorView rows = coding.by_image ? step.inputs[0].permute({0, 2, 3, 1}) : step.inputs[0];
  return make_kernel(kernels::Quantize{rows.shape.dims(), rows.strides, coding}, lowering.target);
}

TensorSpec codes_spec(const kernels::Coding& coding, const Shape& shape) {
  const c10::ScalarType dtype = coding.has_scales() ? c10::kByte : c10::kBFloat16;
  Dims padded = shape.dims();
  (coding.by_image ? padded[1] : padded.back()) = coding.row_bytes() / coding.code_bytes();
  return {dtype, shape, (coding.by_image ? channels_last_spec(dtype, padded) : contiguous_spec(dtype, padded)).strides};
}

TensorView allocate_codes(Trace& trace, const kernels::Coding& coding, const Shape& shape) {
  return {codes_spec(coding, shape),
          trace.add({Buffer::Kind::Temporary, coding.bytes(shape.numel() / coding.width, shape[0])})};
}

}  // namespace stillrun::ops
