#include "ops/trace/step.h"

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

bool Work::strides_fit(const Step& step) const {
  return std::ranges::all_of(step.views(), &TensorView::is_contiguous);
}

c10::SmallVector<TensorView*, 8> Step::views() {
  return present_views<TensorView>(inputs, outputs);
}

c10::SmallVector<const TensorView*, 8> Step::views() const {
  return present_views<const TensorView>(inputs, outputs);
}

}  // namespace stillrun::ops
