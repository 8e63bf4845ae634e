#include "ops/steps/quantize.h"

#include <ostream>

#include "ops/tensor/layout.h"
#include "ops/trace/trace.h"

namespace stillrun::ops {

bool Quantize::operands_fit(const Step& step) const {
  return step.has_inputs(1) && step.inputs[0].dtype == c10::kFloat && step.inputs[0].shape == step.outputs[0].shape &&
         step.inputs[0].shape[format.by_image ? 1 : -1] == format.width;
}

bool Quantize::strides_fit(const Step& step) const {
  return same_layout(step.outputs[0], quantized_spec(format, step.inputs[0].shape));
}

void Quantize::print(std::ostream& out) const {
  out << " group=" << format.group << (format.by_image ? " by_image" : "") << (format.range ? " fixed" : "");
}

kernels::KernelPtr Quantize::lower(const Step& step, Lowering& lowering) const {
  const TensorView rows = format.by_image ? step.inputs[0].permute({0, 2, 3, 1}) : step.inputs[0];
  return make_kernel(kernels::Quantize{rows.shape.dims(), rows.strides, format}, lowering.target);
}

TensorSpec quantized_spec(const kernels::ActivationFormat& format, const Shape& shape) {
  const c10::ScalarType dtype = format.has_scales() ? c10::kByte : c10::kBFloat16;
  Dims padded = shape.dims();
  (format.by_image ? padded[1] : padded.back()) = format.row_bytes() / format.value_bytes();
  return {dtype, shape, (format.by_image ? channels_last_spec(dtype, padded) : contiguous_spec(dtype, padded)).strides};
}

TensorView allocate_quantized(Trace& trace, const kernels::ActivationFormat& format, const Shape& shape) {
  return {quantized_spec(format, shape),
          trace.add({Buffer::Kind::Temporary, format.bytes(shape.numel() / format.width, shape[0])})};
}

}  // namespace stillrun::ops
