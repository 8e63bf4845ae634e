#include "ops/steps/convolution.h"

#include <ostream>

#include "ops/kernels/quantized/amx.h"
#include "ops/kernels/quantized/quantized_gemm.h"

namespace stillrun::ops {

bool Convolution::operands_fit(const Step& step) const {
  return Contraction::operands_fit(step) && maps_images(step) &&
         step.inputs[kRight].shape ==
             Shape{step.outputs[0].shape[1], step.inputs[kLeft].shape[1] / groups, sliding.size[0], sliding.size[1]};
}

void Convolution::print(std::ostream& out) const {
  Contraction::print(out << sliding << " groups=" << groups << (transposed ? " transposed" : ""));
}

kernels::Convolution Convolution::as_kernel(const Step& step) const {
  return {sliding.window(step), groups, step.inputs[kRight].strides, lower_epilogue(step), transposed};
}

std::optional<kernels::PanelLayout> Convolution::panels_for_quantized(const Step& step, const Trace& /*trace*/) const {
  const kernels::PanelLayout layout = panels_of(as_kernel(step));
  return transposed || is_depthwise(layout) ? std::nullopt : std::optional(layout);
}

bool Convolution::winograd_beats_bfloat16(const Step& step) const {
  const kernels::Convolution work = as_kernel(step);
  const kernels::Target target;
  const int64_t pixels = step.outputs[0].numel() / step.outputs[0].shape[1];
  const int64_t words = step.inputs[kRight].numel() / step.inputs[kRight].shape[0] / 2;
  // The margin above 2 is for the filters, which take half the memory of floats and a fraction of Winograd's.
  return kernels::amx_for(pixels, words, target) == nullptr && winograd_beats(work, target.isa, /*speed=*/2.5);
}

kernels::KernelPtr Convolution::lower(const Step& step, Lowering& lowering) const {
  kernels::Convolution work = as_kernel(step);
  work.allows_winograd = lowering.allows_winograd;
  work.encoding = lowering.encoding_of(step.inputs[kRight], panels_of(work));
  return formats.left ? make_quantized_kernel(work, formats, lowering.target) : make_kernel(work, lowering.target);
}

}  // namespace stillrun::ops
