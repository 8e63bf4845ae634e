#include "ops/steps/attention.h"

#include <algorithm>
#include <ostream>

#include "ops/kernels/attention/attention.h"
#include "ops/steps/pointwise.h"

namespace stillrun::ops {

bool Attention::operands_fit(const Step& step) const {
  if (!step.has_inputs(picks ? kPicks + 1 : kPicks) || !std::ranges::all_of(step.views(), [&](const TensorView* view) {
        if (picks && view == &step.inputs[kPicks]) {
          return view->dtype == c10::kLong && view->shape == Shape{step.inputs[kQuery].shape[0]};
        }
        const bool is_cache =
            (view == &step.inputs[kKey] || view == &step.inputs[kValue]) && c10::isReducedFloatingType(view->dtype);
        return view->rank() == 4 &&
               (is_cache || view->dtype == (view == &step.inputs[kFlags] ? c10::kBool : c10::kFloat));
      })) {
    return false;
  }
  const Shape& q = step.inputs[kQuery].shape;
  const Shape& v = step.inputs[kValue].shape;
  const auto is_by_key = [&](const TensorView& view) {
    return !view.present() || view.shape == Shape{q[0], q[1], q[2], v[2]};
  };
  return (picks || v[0] == q[0]) && q[1] % v[1] == 0 && step.inputs[kKey].shape == Shape{v[0], v[1], v[2], q[3]} &&
         step.outputs[0].shape == Shape{q[0], q[1], q[2], v[3]} && is_by_key(step.inputs[kMask]) &&
         is_by_key(step.inputs[kFlags]);
}

bool Attention::strides_fit(const Step& step) const {
  return step.inputs[kQuery].is_unit(-1) && step.inputs[kKey].is_unit(-1) && step.inputs[kValue].is_unit(-1) &&
         step.outputs[0].is_unit(-1) && (!picks || step.inputs[kPicks].is_unit(0));
}

void Attention::print(std::ostream& out) const {
  out << " scale=" << scale << (causal ? " causal" : "") << (blind_gives_nan ? " blind_gives_nan" : "");
}

kernels::KernelPtr Attention::lower(const Step& step, Lowering& lowering) const {
  const TensorView& key = step.inputs[kKey];
  const TensorView& out = step.outputs[0];
  return make_kernel(kernels::Attention{.batch = out.shape[0],
                                        .heads = out.shape[1],
                                        .queries = out.shape[2],
                                        .keys = key.shape[2],
                                        .depth = key.shape[3],
                                        .value_depth = out.shape[3],
                                        .heads_per_key = out.shape[1] / key.shape[1],
                                        .pool_rows = picks ? key.shape[0] : 0,
                                        .q_strides = step.inputs[kQuery].strides,
                                        .k_strides = key.strides,
                                        .v_strides = step.inputs[kValue].strides,
                                        .mask_strides = step.inputs[kMask].strides,
                                        .flag_strides = step.inputs[kFlags].strides,
                                        .out_strides = out.strides,
                                        .scale = scale,
                                        .has_mask = step.inputs[kMask].present(),
                                        .hiding = step.inputs[kFlags].present() ? std::optional(hiding) : std::nullopt,
                                        .causal = causal,
                                        .blind_gives_nan = blind_gives_nan,
                                        .may_round = may_round,
                                        .k_element = element_of(key.dtype).value(),
                                        .v_element = element_of(step.inputs[kValue].dtype).value()},
                     lowering.target);
}

}  // namespace stillrun::ops
