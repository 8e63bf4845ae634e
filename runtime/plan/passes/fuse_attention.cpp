#include "ops/steps/attention.h"
#include "ops/steps/pointwise.h"
#include "ops/steps/product.h"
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
  return product && step.outputs[0].dtype == c10::kFloat &&
         (step.outputs[0].rank() == 3 || step.outputs[0].rank() == 4) && !product->epilogue.activation.op &&
         !step.inputs[ops::kScale].present();
}

TensorView with_batch(const TensorView& view) {
  return view.present() && view.rank() == 3 ? view.insert(0) : view;
}

/// The one step that does the work of the three, if there is one.
std::optional<Step> as_attention(const Step& scores, const Step& softmax, const Step& mix) {
  const ops::Epilogue& epilogue = scores.as<ops::Product>()->epilogue;
  const TensorView& bias = scores.inputs[ops::kBias];
  const TensorView& addend = scores.inputs[ops::kAddend];
  if ((addend.present() && (bias.present() || epilogue.beta != 1)) || mix.as<ops::Product>()->epilogue.alpha != 1 ||
      mix.inputs[ops::kBias].present() || mix.inputs[ops::kAddend].present()) {
    return std::nullopt;
  }
  ops::Attention attention(static_cast<float>(epilogue.alpha));
  attention.blind_gives_nan = true;
  Step step(
      attention,
      {with_batch(scores.inputs[ops::kLeft]), with_batch(scores.inputs[ops::kRight].transpose(-2, -1)),
       with_batch(mix.inputs[ops::kRight]), with_batch(bias.present() ? bias.expand(scores.outputs[0].shape) : addend)},
      {with_batch(mix.outputs[0])});
  for (const Step* part : {&scores, &softmax, &mix}) {
    step.operators.append(part->operators.begin(), part->operators.end());
  }
  return step.strides_fit() ? std::optional(std::move(step)) : std::nullopt;
}

}  // namespace

void fuse_attention(ops::Trace& trace) {
  Uses uses(trace);
  std::vector<bool> erased(trace.steps.size());
  for (int index = 0; index < std::ssize(trace.steps); ++index) {
    Step& mix = trace.steps[index];
    const auto producer = [&](const TensorView& view) {
      const int writer = uses.private_writer(trace, view, index);
      return writer >= 0 && trace.steps[writer].outputs[0] == view ? writer : -1;
    };
    const int softmax = is_product_of_heads(mix) ? producer(mix.inputs[ops::kLeft]) : -1;
    const int scores = softmax >= 0 && is_softmax(trace.steps[softmax]) ? producer(trace.steps[softmax].inputs[0]) : -1;
    if (scores < 0 || !is_product_of_heads(trace.steps[scores])) {
      continue;
    }
    if (std::optional<Step> attention = as_attention(trace.steps[scores], trace.steps[softmax], mix)) {
      mix = std::move(*attention);
      erased[scores] = erased[softmax] = true;
    }
  }
  erase_steps(trace, erased);
}

}  // namespace stillrun
