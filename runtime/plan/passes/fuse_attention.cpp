#include "ops/steps/attention.h"
#include "ops/steps/pointwise.h"
#include "ops/steps/product.h"
#include "ops/tensor/layout.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using ops::Step;

bool is_softmax(const Step& step) {
  const auto* pointwise = step.as<ops::Pointwise>();
  return pointwise && step.inputs.size() == 1 && pointwise->program.instructions.size() == 2 &&
         pointwise->program.instructions[1].op == &kernels::elementwise_op("softmax");
}

/// A float32 product over heads, or over batch and heads, with no scale for each column and no activation.
bool is_product_of_heads(const Step& step) {
  const auto* product = step.as<ops::Product>();
  return product && step.inputs[ops::kRight].dtype == c10::kFloat &&
         (step.outputs[0].rank() == 3 || step.outputs[0].rank() == 4) && product->epilogue.is_linear() &&
         !step.inputs[ops::kScale].present();
}

/// A step that gives some scores a constant, by `masked_fill` or `where`.
struct Fill {
  TensorView scores, flags;
  kernels::Hiding hiding;
};

std::optional<Fill> as_fill(const Step& step) {
  using kernels::Instruction;
  const auto* pointwise = step.as<ops::Pointwise>();
  if (!pointwise || step.inputs.size() != 2 || pointwise->program.instructions.size() != 4) {
    return std::nullopt;
  }
  const auto& instructions = pointwise->program.instructions;
  const Instruction& last = instructions.back();
  const bool is_where = last.op == &kernels::elementwise_op("where");
  if (!is_where && last.op != &kernels::elementwise_op("masked_fill")) {
    return std::nullopt;
  }
  const auto operand = [&](int place) { return instructions[last.args[place]]; };
  const bool keeps_where_set = is_where && operand(1).kind == Instruction::Kind::Load;
  const Instruction flags = operand(is_where ? 0 : 1), fill = operand(is_where && !keeps_where_set ? 1 : 2);
  const Instruction scores = operand(!is_where ? 0 : keeps_where_set ? 1 : 2);
  if (flags.kind != Instruction::Kind::Load || scores.kind != Instruction::Kind::Load ||
      step.inputs[flags.args[0]].dtype != c10::kBool) {
    return std::nullopt;
  }
  return Fill{step.inputs[scores.args[0]], step.inputs[flags.args[0]], {!keeps_where_set, fill.constant}};
}

/// The other operand of a step that adds something to the scores, which are its first. Absent if it is no such step.
TensorView addend_of(const Step& step) {
  const auto* pointwise = step.as<ops::Pointwise>();
  const bool is_sum = pointwise && step.inputs.size() == 2 && pointwise->program.instructions.size() == 3 &&
                      pointwise->program.instructions[2].op == &kernels::elementwise_op("add");
  return is_sum && step.inputs[1].dtype == c10::kFloat ? step.inputs[1] : TensorView();
}

/// Sums up a bias and a mask that a model adds to the scores one by one, once for all its layers.
class Sums {
 public:
  explicit Sums(ops::Trace& trace) : trace_(trace) {}

  /// `adder` has the program, and the step that is to read the sum is at `index`.
  TensorView of(const TensorView& bias, const Step& adder, int index, int region) {
    const Step::Inputs inputs{bias, adder.inputs[1]};
    if (sums_.empty() || region != region_ || !std::ranges::equal(sums_.back().second.inputs, inputs)) {
      const TensorView sum = trace_.allocate(contiguous_spec(c10::kFloat, bias.shape));
      sums_.emplace_back(index, Step(*adder.as<ops::Pointwise>(), inputs, {sum})).second.operators = adder.operators;
      region_ = region;
    }
    return sums_.back().second.outputs[0];
  }

  void insert(std::vector<bool>& erased) {
    for (; !sums_.empty(); sums_.pop_back()) {
      trace_.steps.insert(trace_.steps.begin() + sums_.back().first, std::move(sums_.back().second));
      erased.insert(erased.begin() + sums_.back().first, false);
    }
  }

 private:
  ops::Trace& trace_;
  std::vector<std::pair<int, Step>> sums_;
  int region_ = 0;
};

TensorView with_batch(const TensorView& view) {
  return view.present() && view.rank() == 3 ? view.insert(0) : view;
}

/// The one step that does the work of both products and what lies between, if there is one.
std::optional<Step> as_attention(const Step& scores, const Fill& fill, const Step& mix) {
  const ops::Epilogue& epilogue = scores.as<ops::Product>()->epilogue;
  const TensorView& bias = scores.inputs[ops::kBias];
  const TensorView& addend = scores.inputs[ops::kAddend];
  if ((addend.present() && (bias.present() || epilogue.beta != 1)) || mix.as<ops::Product>()->epilogue.alpha != 1 ||
      mix.inputs[ops::kBias].present() || mix.inputs[ops::kAddend].present()) {
    return std::nullopt;
  }
  ops::Attention attention(static_cast<float>(epilogue.alpha));
  attention.blind_gives_nan = true;
  attention.hiding = fill.hiding;
  Step step(attention,
            {with_batch(scores.inputs[ops::kLeft]), with_batch(scores.inputs[ops::kRight].transpose(-2, -1)),
             with_batch(mix.inputs[ops::kRight]),
             with_batch(bias.present() ? bias.expand(scores.outputs[0].shape) : addend), with_batch(fill.flags)},
            {with_batch(mix.outputs[0])});
  return step.strides_fit() ? std::optional(std::move(step)) : std::nullopt;
}

}  // namespace

void fuse_attention(ops::Trace& trace) {
  Uses uses(trace);
  Sums sums(trace);
  std::vector<bool> erased(trace.steps.size());
  for (int index = 0; index < std::ssize(trace.steps); ++index) {
    Step& mix = trace.steps[index];
    // From the last product back: the softmax, perhaps a fill and a second addend, and the scores.
    c10::SmallVector<int, 4> chain{index};
    const auto extend = [&](const TensorView& view) {
      const int writer = uses.private_writer(trace, view, chain.back());
      chain.push_back(writer);
      return writer >= 0 && trace.steps[writer].outputs[0] == view;
    };
    const auto last = [&]() -> const Step& { return trace.steps[chain.back()]; };
    if (!is_product_of_heads(mix) || !extend(mix.inputs[ops::kLeft]) || !is_softmax(last()) ||
        !extend(last().inputs[0])) {
      continue;
    }
    const std::optional<Fill> fill = as_fill(last());
    if (fill && !extend(fill->scores)) {
      continue;
    }
    const Step* adder = addend_of(last()).present() ? &last() : nullptr;
    if ((adder && !extend(adder->inputs[0])) || !is_product_of_heads(last()) ||
        (adder && !last().inputs[ops::kAddend].present())) {
      continue;
    }
    if (std::optional<Step> attention = as_attention(last(), fill.value_or(Fill()), mix)) {
      if (adder) {
        attention->inputs[ops::Attention::kMask] =
            with_batch(sums.of(last().inputs[ops::kAddend], *adder, index, uses.region[index]));
      }
      std::ranges::reverse(chain);
      for (const int part : chain) {
        attention->operators.append(trace.steps[part].operators.begin(), trace.steps[part].operators.end());
        erased[part] = part != index;
      }
      mix = std::move(*attention);
    }
  }
  sums.insert(erased);
  erase_steps(trace, erased);
}

}  // namespace stillrun
