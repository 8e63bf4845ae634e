#include "ops/step.h"

#include <algorithm>

namespace stillrun::ops {

bool Pointwise::along_rows() const {
  return std::ranges::any_of(program.instructions, [](const auto& i) { return i.op && i.op->along_rows; });
}

Epilogue* Step::epilogue() {
  if (auto* product = as<Product>()) {
    return &product->epilogue;
  }
  auto* convolution = as<Convolution>();
  return convolution ? &convolution->epilogue : nullptr;
}

bool Step::strides_fit() const {
  const auto unit = [](const TensorView& view, int64_t axis) { return !view.present() || view.is_unit(axis); };
  if (as<Product>() || as<Convolution>()) {
    const int64_t columns = column_axis();
    return unit(outputs[0], columns) && unit(inputs[kScale], 0) && unit(inputs[kBias], 0) &&
           (is_blas() || (unit(inputs[kAddend], columns) && (as<Convolution>() || unit(inputs[kLeft], -1))));
  }
  if (as<Pool>()) {
    return unit(inputs[0], 1) && unit(outputs[0], 1);
  }
  if (as<Gather>()) {
    return unit(inputs[0], 1) && unit(inputs[1], 0) && unit(inputs[2], 0) && unit(outputs[0], 1);
  }
  if (as<Attention>()) {
    return unit(inputs[0], -1) && unit(inputs[1], -1) && unit(inputs[2], -1) && unit(outputs[0], -1);
  }
  return true;
}

bool Step::may_overwrite(size_t input) const {
  if (as<Pointwise>()) {
    return outputs.size() == 1 && inputs[input].dtype == outputs[0].dtype;
  }
  return (as<Product>() || as<Convolution>()) && input == kAddend;
}

}  // namespace stillrun::ops
