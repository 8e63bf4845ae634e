#include <map>

#include "ops/steps/attention.h"
#include "ops/steps/loop.h"
#include "ops/steps/product.h"
#include "ops/steps/rows.h"
#include "ops/tensor/layout.h"
#include "runtime/plan/passes/passes.h"
#include "runtime/plan/passes/rows/liveness.h"

namespace stillrun {
namespace {

using ops::Step;
using rows::Liveness;
using rows::LiveSet;

/// With fewer multiplications to spare, the lists would cost more than they can save.
constexpr double kLeastMultiplications = 1 << 22;

double multiplications(const Step& step) {
  return step.as<ops::Product>()
             ? static_cast<double>(step.outputs[0].numel()) * static_cast<double>(step.inputs[ops::kLeft].shape[-1])
             : 0;
}

class Rewriter {
 public:
  Rewriter(ops::Trace& trace, const Liveness& liveness)
      : trace_(trace), liveness_(liveness), has_gaps_(trace.buffers.size()) {}

  void run() {
    std::vector<Step> steps = std::exchange(trace_.steps, {});
    for (size_t index = 0; index < steps.size(); ++index) {
      if (liveness_.is_early[index]) {
        trace_.steps.push_back(std::move(steps[index]));
      }
    }
    for (size_t index = 0; index < steps.size(); ++index) {
      if (!liveness_.is_early[index]) {
        add(std::move(steps[index]), liveness_.skips[index]);
      }
    }
  }

 private:
  void add(Step step, const std::optional<Liveness::Skip>& skip) {
    operators_ = step.operators;
    if (step.as<ops::Attention>()) {
      clear_dead_rows(step.inputs[ops::Attention::kKey]);
      clear_dead_rows(step.inputs[ops::Attention::kValue]);
    }
    if (!skip) {
      return trace_.steps.push_back(std::move(step));
    }
    if (!skip->masking) {
      return emit_with_gaps(std::move(step), *skip);
    }
    for (size_t output = 0; output < step.outputs.size(); ++output) {
      const TensorView& view = step.outputs[output];
      Step part = rows::Formula(step, step.as<ops::Pointwise>()->program.results[output]).into(view);
      if (output == skip->masking->output) {
        emit_on_rows(std::move(part), skip->live, skip->axes, /*takes_the_dead=*/false);
        fill_dead_rows(view, skip->masking->fill, skip->live, skip->axes);
      } else {
        skip->masking->is_of_the_mask[output] ? emit(std::move(part)) : emit_with_gaps(std::move(part), *skip);
      }
    }
  }

  /// No view shows the gaps in a result, but its storage could be saved, and must not hold whatever was there.
  void emit_with_gaps(Step step, const Liveness::Skip& skip) {
    const Step::Outputs outputs = step.outputs;
    emit_on_rows(std::move(step), skip.live, skip.axes, /*takes_the_dead=*/false);
    for (const TensorView& view : outputs) {
      has_gaps_[view.buffer] = true;
      if (trace_.buffer(view).kind == ops::Buffer::Kind::Result) {
        fill_dead_rows(view, 0, skip.live, skip.axes);
      }
    }
  }

  void emit(Step step) {
    step.operators = operators_;
    trace_.steps.push_back(std::move(step));
  }

  void emit_on_rows(Step step, const LiveSet& live, const rows::TokenAxes& axes, bool takes_the_dead) {
    step.inputs.push_back(list_of(live, axes.is_transposed));
    step.work = std::make_unique<ops::OnRows>(std::move(step.work), axes.outer(), axes.inner(), takes_the_dead);
    emit(std::move(step));
  }

  void fill_dead_rows(const TensorView& view, float value, const LiveSet& live, const rows::TokenAxes& axes) {
    const ops::Pointwise constant({{{.constant = value}}, {0}});
    emit_on_rows(Step(constant, {}, {view}), live, axes, /*takes_the_dead=*/true);
  }

  /// Attention may read keys and values that it gives no weight, and a stale NaN would outlast that.
  void clear_dead_rows(const TensorView& view) {
    if (const Liveness::Demand& demand = liveness_.demands[view.buffer]; has_gaps_[view.buffer]) {
      fill_dead_rows(view, 0, demand.live, axes_of(view, demand.layout.value()).value());
    }
  }

  TensorView list_of(const LiveSet& live, bool is_transposed) {
    TensorView& list = lists_[{live, is_transposed}];
    if (!list.present()) {
      kernels::ListRows parts{live.batch.texts, live.batch.length, is_transposed};
      Step::Inputs inputs;
      for (const size_t seed : live.seeds) {
        std::visit([&](const auto& own) { add_seed(own, parts, inputs); }, liveness_.seeds[seed]);
      }
      for (const size_t mask : live.masks) {
        parts.masks.push_back(part_of(liveness_.masks[mask], inputs));
      }
      list = trace_.allocate(contiguous_spec(c10::kInt, {live.batch.tokens() + 1}));
      emit(Step(ops::ListRows(std::move(parts)), std::move(inputs), {list}));
    }
    return list;
  }

  static size_t take(const TensorView& view, Step::Inputs& inputs) {
    inputs.push_back(view);
    return inputs.size() - 1;
  }

  void add_seed(const rows::Formula& is_kept, kernels::ListRows& parts, Step::Inputs& inputs) {
    const TensorView flags = trace_.allocate(contiguous_spec(c10::kBool, is_kept.inputs[0].shape));
    emit(is_kept.into(flags));
    parts.flagged.push_back({take(flags, inputs)});
  }

  static void add_seed(const kernels::ListRows::Fixed& fixed, kernels::ListRows& parts, Step::Inputs& /*inputs*/) {
    parts.fixed.push_back(fixed);
  }

  static void add_seed(const rows::Picked& picked, kernels::ListRows& parts, Step::Inputs& inputs) {
    kernels::ListRows::Picked& part = parts.picked.emplace_back(picked.part);
    for (std::optional<size_t>* input : {&part.text.input, &part.place.input}) {
      if (input->has_value()) {
        *input = take(picked.indices[input->value()], inputs);
      }
    }
  }

  static kernels::ListRows::Mask part_of(const rows::Mask& mask, Step::Inputs& inputs) {
    kernels::ListRows::Mask part{.added_strides = mask.added.strides,
                                 .flag_strides = mask.flags.strides,
                                 .hiding = mask.hiding,
                                 .causal = mask.causal};
    for (const auto& [view, input] : {std::pair(&mask.added, &part.added), std::pair(&mask.flags, &part.flags)}) {
      if (view->present()) {
        *input = take(*view, inputs);
        part.heads = view->strides[1] == 0 ? part.heads : view->shape[1];
      }
    }
    return part;
  }

  ops::Trace& trace_;
  const Liveness& liveness_;
  std::vector<bool> has_gaps_;  // By buffer.
  std::map<std::pair<LiveSet, bool>, TensorView> lists_;
  c10::SmallVector<const ops::Operator*, 4> operators_;  // Of the step that is being added.
};

}  // namespace

void skip_dead_rows(ops::Trace& trace, c10::ArrayRef<TensorView> results) {
  double all = 0, spared = 0;
  for (const Step& step : trace.steps) {
    if (step.as<ops::LoopBegin>()) {
      return;
    }
    all += multiplications(step);
  }
  if (all < kLeastMultiplications) {
    return;
  }
  const Liveness liveness(trace, results);
  for (size_t index = 0; index < trace.steps.size(); ++index) {
    spared += liveness.skips[index] ? multiplications(trace.steps[index]) : 0;
  }
  if (spared >= kLeastMultiplications) {
    Rewriter(trace, liveness).run();
  }
}

}  // namespace stillrun
