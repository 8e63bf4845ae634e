#include "ops/steps/contraction.h"

#include <algorithm>
#include <ostream>

#include "ops/steps/quantize.h"

namespace stillrun::ops {

bool Contraction::operands_fit(const Step& step) const {
  if (!step.has_inputs(kAddend + 1) || !step.inputs[kLeft].present() || !step.inputs[kRight].present()) {
    return false;
  }
  const TensorView& out = step.outputs[0];
  const auto has_shape = [&](size_t input, const Shape& shape) {
    return !step.inputs[input].present() || step.inputs[input].shape == shape;
  };
  const auto holds = [](const TensorView& view, const std::optional<kernels::ActivationFormat>& format) {
    return view.dtype == (format ? quantized_spec(*format, view.shape).dtype : c10::kFloat);
  };
  const Shape columns{out.shape[column_axis(step)]};
  return has_shape(kScale, columns) && has_shape(kBias, columns) && has_shape(kAddend, out.shape) &&
         (is_blas()
              ? std::ranges::all_of(step.views(), [&](const TensorView* view) { return view->dtype == out.dtype; })
              : holds(step.inputs[kLeft], formats.left) && holds(step.inputs[kAddend], formats.addend) &&
                    holds(out, formats.out));
}

bool Contraction::strides_fit(const Step& step) const {
  const int64_t columns = column_axis(step);
  return step.outputs[0].is_unit(columns) && step.inputs[kScale].is_absent_or_unit(0) &&
         step.inputs[kBias].is_absent_or_unit(0) && (is_blas() || step.inputs[kAddend].is_absent_or_unit(columns));
}

void Contraction::print(std::ostream& out) const {
  out << " alpha=" << epilogue.alpha << " beta=" << epilogue.beta << (epilogue.gates ? " gates" : "");
  if (epilogue.activation.op) {
    out << " activation=" << epilogue.activation.op->name;
  }
}

kernels::Epilogue Contraction::lower_epilogue(const Step& step) const {
  return {.alpha = static_cast<float>(epilogue.alpha),
          .has_addend = step.inputs[kAddend].present(),
          .beta = static_cast<float>(epilogue.beta),
          .addend_strides = step.inputs[kAddend].strides,
          .activation = epilogue.activation,
          .gates = epilogue.gates};
}

}  // namespace stillrun::ops
