#include "ops/steps/attention.h"
#include "ops/steps/indexing.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using ops::Attention;
using ops::Indexing;

/// The step that makes the view as `pool[picks]`, if only step `reader` needs that. Else -1.
int picker_of(const ops::Trace& trace, const Uses& uses, const TensorView& view, int reader) {
  const int writer = uses.private_writer(trace, view, reader);
  const auto* indexing = writer < 0 ? nullptr : trace.steps[writer].as<Indexing>();
  if (!indexing || indexing->mode != Indexing::Mode::Read || indexing->convention != Indexing::Convention::Python ||
      indexing->table_axes != Dims{-1, 1, 2, 3} || indexing->indexed_axes != Dims{0}) {
    return -1;
  }
  const ops::Step& step = trace.steps[writer];
  const TensorView &pool = step.inputs[Indexing::kTable], &picks = step.inputs[Indexing::kFirstIndex];
  const bool fits = step.outputs[0] == view && pool.is_unit(-1) && picks.dtype == c10::kLong && picks.is_unit(0);
  return fits ? writer : -1;
}

}  // namespace

void attend_to_pools(ops::Trace& trace) {
  const Uses uses(trace);
  std::vector<bool> erased(trace.steps.size());
  for (int index = 0; index < std::ssize(trace.steps); ++index) {
    ops::Step& step = trace.steps[index];
    auto* attention = step.as<Attention>();
    const int keys = attention ? picker_of(trace, uses, step.inputs[Attention::kKey], index) : -1;
    const int values = keys < 0 ? -1 : picker_of(trace, uses, step.inputs[Attention::kValue], index);
    if (values < 0) {
      continue;
    }
    const auto picks_of = [&](int picker) {
      return trace.steps[picker].inputs[Indexing::kFirstIndex].select(3, 0).select(2, 0).select(1, 0);
    };
    const auto pool_of = [&](int picker) { return trace.steps[picker].inputs[Indexing::kTable]; };
    if (picks_of(keys) == picks_of(values) && pool_of(keys).shape[0] == pool_of(values).shape[0]) {
      step.inputs[Attention::kKey] = pool_of(keys);
      step.inputs[Attention::kValue] = pool_of(values);
      step.inputs.push_back(picks_of(keys));
      step.operators.insert(step.operators.begin(), trace.steps[keys].operators.begin(),
                            trace.steps[keys].operators.end());
      attention->picks = erased[keys] = erased[values] = true;
    }
  }
  erase_steps(trace, erased);
}

}  // namespace stillrun
