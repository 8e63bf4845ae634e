#include "ops/steps/rows.h"

#include <ostream>

#include "ops/kernels/rows/on_rows.h"
#include "ops/steps/copy.h"
#include "ops/steps/pointwise.h"
#include "ops/steps/reduce.h"

namespace stillrun::ops {
namespace {

/// The operands as the inner kind knows them. A kind reads nothing else of a step.
Step without_list(const Step& step) {
  return Step(Copy(), {step.inputs.begin(), step.inputs.end() - 1}, step.outputs);
}

/// Whether all its operands have the rows on the same axes, so that it can run on a part of them.
bool can_be_cut(const Work& work) {
  return work.kind() == Pointwise::kKind || work.kind() == Copy::kKind || work.kind() == Reduce::kKind;
}

}  // namespace

bool ListRows::operands_fit(const Step& step) const {
  return step.outputs.size() == 1 && step.outputs[0].dtype == c10::kInt &&
         step.outputs[0].numel() == parts.texts * parts.length + 1;
}

kernels::KernelPtr ListRows::lower(const Step& /*step*/, Lowering& lowering) const {
  return make_kernel(parts, lowering.target);
}

bool OnRows::operands_fit(const Step& step) const {
  const Shape& shape = step.outputs[0].shape;
  return !step.inputs.empty() && step.inputs.back().numel() == (outer < 0 ? 1 : shape[outer]) * shape[inner] + 1 &&
         step.inputs.size() + step.outputs.size() <= kernels::kMostRowOperands &&
         work->operands_fit(without_list(step));
}

bool OnRows::strides_fit(const Step& step) const {
  return work->strides_fit(without_list(step));
}

bool OnRows::may_overwrite(const Step& step, size_t input) const {
  return input + 1 < step.inputs.size() && work->may_overwrite(without_list(step), input);
}

void OnRows::print(std::ostream& out) const {
  work->print(out << (takes_the_dead ? " dead " : " live ") << work->kind());
}

kernels::KernelPtr OnRows::lower(const Step& step, Lowering& lowering) const {
  const Step whole = without_list(step);
  const Shape& shape = step.outputs[0].shape;
  kernels::OnRows on_rows{.whole = work->lower(whole, lowering),
                          .inputs = whole.inputs.size(),
                          .texts = outer < 0 ? 1 : shape[outer],
                          .length = shape[inner],
                          .takes_the_dead = takes_the_dead};
  if (can_be_cut(*work)) {
    for (const TensorView* view : whole.views()) {
      on_rows.strides.push_back(
          {outer < 0 ? 0 : view->strides[outer] * view->element_bytes(), view->strides[inner] * view->element_bytes()});
      on_rows.cycles += static_cast<double>(view->numel()) / 8;
    }
    Lowering alone = lowering;
    alone.target.threads = 1;
    for (const int64_t rows : {32, 8, 1}) {
      Step piece = without_list(step);
      for (TensorView* view : piece.views()) {
        *view = (outer < 0 ? *view : view->narrow(outer, 0, 1)).narrow(inner, 0, std::min(rows, on_rows.length));
      }
      on_rows.pieces.push_back({std::min(rows, on_rows.length), work->lower(piece, alone)});
    }
  }
  return make_kernel(std::move(on_rows), lowering.target);
}

}  // namespace stillrun::ops
