#include "ops/step.h"

#include <algorithm>
#include <span>

namespace stillrun::ops {
namespace {

template <class View>
c10::SmallVector<View*, 8> present_views(std::span<View> inputs, std::span<View> outputs) {
  c10::SmallVector<View*, 8> present;
  for (const std::span<View> views : {inputs, outputs}) {
    for (View& view : views) {
      if (view.present()) {
        present.push_back(&view);
      }
    }
  }
  return present;
}

}  // namespace

bool Pointwise::along_rows() const {
  return std::ranges::any_of(program.instructions, [](const auto& i) { return i.op && i.op->along_rows; });
}

c10::SmallVector<TensorView*, 8> Step::views() {
  return present_views<TensorView>(inputs, outputs);
}

c10::SmallVector<const TensorView*, 8> Step::views() const {
  return present_views<const TensorView>(inputs, outputs);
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
