#include <cmath>

#include "ops/steps/contraction.h"
#include "ops/steps/pointwise.h"
#include "ops/tensor/layout.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using kernels::Instruction;
using ops::kAddend;
using ops::kBias;
using ops::kScale;
using ops::Step;

ops::Epilogue& epilogue_of(const Step& product) {
  return product.work->contraction()->epilogue;
}

int64_t column_axis(const Step& product) {
  return product.work->contraction()->column_axis(product);
}

bool is_blas(const Step& step) {
  return step.work->contraction() && step.work->contraction()->is_blas();
}

/// A pointwise step that applies one operator to the result of a product and to other operands.
struct Consumer {
  const kernels::ElementwiseOp* op = nullptr;
  size_t place = 0;  // Of the product among the operands.
  c10::SmallVector<std::optional<float>, kernels::kMaxArity> constants;
  c10::SmallVector<std::optional<TensorView>, kernels::kMaxArity> views;  // With the shape of the product.
};

class Accumulator {
 public:
  explicit Accumulator(ops::Trace& trace) : trace_(trace), uses_(trace), erased_(trace.steps.size()) {}

  void run() {
    for (int i = 0; i < std::ssize(trace_.steps); ++i) {
      if (trace_.steps[i].as<ops::Pointwise>()) {
        absorb(i);
      }
    }
    erase_steps(trace_, erased_);
  }

 private:
  /// The product whose whole result is `view`, if step `reader` alone reads it and the product can move there.
  Step* product_of(const TensorView& view, int reader) {
    const int writer = uses_.private_writer(trace_, view, reader);
    if (writer < 0 || view.dtype != c10::kFloat) {
      return nullptr;
    }
    Step& step = trace_.steps[writer];
    return step.work->contraction() && epilogue_of(step).is_linear() ? &step : nullptr;
  }

  void absorb(int index) {
    Step& step = trace_.steps[index];
    const auto& instructions = step.as<ops::Pointwise>()->program.instructions;
    const Instruction& last = instructions.back();
    if (!last.op || last.op->along_rows || step.outputs[0].dtype != c10::kFloat ||
        std::ranges::count(instructions, Instruction::Kind::Apply, &Instruction::kind) != 1) {
      return;
    }
    // The later product first, so that a sum accumulates in the order in which it was written.
    c10::SmallVector<std::pair<int, size_t>, 2> candidates;
    for (size_t place = 0; std::cmp_less(place, last.op->arity); ++place) {
      const Instruction& operand = instructions[last.args[place]];
      if (operand.kind == Instruction::Kind::Load && product_of(step.inputs[operand.args[0]], index)) {
        candidates.emplace_back(uses_[step.inputs[operand.args[0]]].writer, place);
      }
    }
    std::ranges::sort(candidates, std::greater());
    for (const auto& [writer, place] : candidates) {
      Step& product = trace_.steps[writer];
      const TensorView& through = step.inputs[instructions[last.args[place]].args[0]];
      Consumer consumer{last.op, place};
      for (int i = 0; i < last.op->arity; ++i) {
        const Instruction& operand = instructions[last.args[i]];
        const bool loaded = operand.kind == Instruction::Kind::Load;
        consumer.constants.push_back(loaded ? std::nullopt : std::optional(operand.constant));
        consumer.views.push_back(loaded ? reindex(step.inputs[operand.args[0]], through, product.outputs[0])
                                        : std::nullopt);
      }
      const std::optional<TensorView> out = reindex(step.outputs[0], through, product.outputs[0]);
      if (out && same_layout(*out, product.outputs[0]) && extend(product, consumer, writer)) {
        product.outputs[0] = *out;
        product.operators.append(step.operators.begin(), step.operators.end());
        step = std::move(product);
        erased_[writer] = true;
        return;
      }
    }
  }

  /// This and each function below either does all that it says, or changes nothing and gives false.
  bool extend(Step& product, const Consumer& consumer, int position) {
    const std::string_view name = consumer.op->name;
    const size_t other = 1 - consumer.place;
    if (name == "neg") {
      return scale(product, -1);
    }
    if (name == "mul" || (name == "div" && consumer.place == 0)) {
      if (const std::optional<float> factor = consumer.constants[other]) {
        return scale(product, name == "mul" ? *factor : 1 / static_cast<double>(*factor));
      }
      return name == "mul" && consumer.views[other] &&
             (scale_columns(product, *consumer.views[other]) || gate(product, *consumer.views[other]));
    }
    if ((name == "add" || name == "sub" || (name == "add_scaled" && consumer.constants[2])) && consumer.views[other]) {
      const double second = name == "add" ? 1 : name == "sub" ? -1 : consumer.constants[2].value();
      return consumer.place == 0 ? add(product, 1, *consumer.views[other], second, position)
                                 : add(product, second, *consumer.views[other], 1, position);
    }
    if (is_blas(product) || consumer.place != 0 ||
        std::ranges::count(consumer.constants, false, &std::optional<float>::has_value) != 1) {
      return false;
    }
    kernels::Activation& activation = epilogue_of(product).activation;
    activation.op = consumer.op;
    std::transform(consumer.constants.begin() + 1, consumer.constants.end(), activation.constants.begin(),
                   [](std::optional<float> constant) { return constant.value(); });
    return true;
  }

  /// BLAS skips a term whose factor is 0, and an infinite factor does not distribute over a sum.
  static bool is_safe(double factor) { return std::abs(factor) > 1e-20 && std::abs(factor) < 1e20; }

  bool can_scale(const Step& product, double factor) const {
    const ops::Epilogue& epilogue = epilogue_of(product);
    return factor == 1 || (is_safe(epilogue.alpha * factor) && is_safe(epilogue.beta * factor) &&
                           (!product.inputs[kBias].present() || trace_.constant(product.inputs[kBias])));
  }

  bool scale(Step& product, double factor) {
    if (factor == 1 || !can_scale(product, factor)) {
      return factor == 1;
    }
    ops::Epilogue& epilogue = epilogue_of(product);
    epilogue.alpha *= factor;
    epilogue.beta *= factor;
    if (const std::optional<at::Tensor> bias = trace_.constant(product.inputs[kBias])) {
      product.inputs[kBias] = trace_.fold(bias->mul(factor));
    }
    return true;
  }

  /// The contiguous vector that `view` repeats for each row of the product, if that is what it does.
  static std::optional<TensorView> as_columns(const Step& product, const TensorView& view) {
    const int64_t columns = column_axis(product);
    for (int64_t axis = 0; axis < view.rank(); ++axis) {
      if (axis == columns ? !view.is_unit(axis) : view.shape[axis] > 1 && view.strides[axis] != 0) {
        return std::nullopt;
      }
    }
    return TensorView{{view.dtype, {view.shape[columns]}, {1}}, view.buffer, view.offset, view.step};
  }

  bool scale_columns(Step& product, const TensorView& view) {
    const std::optional<TensorView> columns = as_columns(product, view);
    const std::optional<at::Tensor> factors = columns ? trace_.constant(*columns) : std::nullopt;
    if (!factors || view.dtype != c10::kFloat || is_blas(product) || product.inputs[kScale].present() ||
        product.inputs[kAddend].present() ||
        !std::ranges::all_of(std::span(factors->const_data_ptr<float>(), factors->numel()),
                             [](float factor) { return std::isfinite(factor); })) {
      return false;
    }
    if (product.inputs[kBias].present()) {
      const std::optional<at::Tensor> bias = trace_.constant(product.inputs[kBias]);
      if (!bias) {
        return false;
      }
      product.inputs[kBias] = trace_.fold(bias->mul(*factors));
    }
    product.inputs[kScale] = *columns;
    return true;
  }

  /// Multiplies by a tensor that an earlier step has made, as a gated feed-forward does.
  bool gate(Step& product, const TensorView& factor) {
    if (is_blas(product) || product.inputs[kAddend].present() || factor.dtype != c10::kFloat ||
        !factor.is_unit(column_axis(product)) || uses_[factor].writer < 0) {
      return false;
    }
    product.inputs[kAddend] = factor;
    epilogue_of(product).gates = true;
    return true;
  }

  /// Makes the product compute `own * product + factor * term`.
  bool add(Step& product, double own, const TensorView& term, double factor, int position) {
    if (term.dtype != c10::kFloat || !is_safe(factor)) {
      return false;
    }
    const std::optional<TensorView> columns = is_blas(product) ? std::nullopt : as_columns(product, term);
    if (columns && factor == 1 && !product.inputs[kBias].present()) {
      return scale(product, own) && (product.inputs[kBias] = *columns).present();
    }
    if (const auto values = columns ? trace_.constant(*columns) : std::nullopt;
        values && trace_.constant(product.inputs[kBias]) && scale(product, own)) {
      product.inputs[kBias] = trace_.fold(trace_.constant(product.inputs[kBias]).value().add(*values, factor));
      return true;
    }
    if (!is_blas(product) && !term.is_unit(column_axis(product))) {
      return false;
    }
    if (product.inputs[kAddend].present()) {
      return add_to_earlier(product, own, term, factor, position);
    }
    if (!scale(product, own)) {
      return false;
    }
    product.inputs[kAddend] = term;
    epilogue_of(product).beta = factor;
    return true;
  }

  /// In `(a@A + b@B) + (c@C + d@D)`, the sum on the left becomes the addend of `c@C`.
  bool add_to_earlier(Step& product, double own, const TensorView& term, double factor, int position) {
    const TensorView& partial = product.inputs[kAddend];
    Step* earlier = product_of(partial, position);
    const int writer = uses_[partial].writer;
    if (!earlier || !(earlier->outputs[0] == partial) || uses_[term].writer < 0 || uses_[term].writer >= writer ||
        std::abs(own) != 1 || product.inputs[kBias].present() || !can_scale(product, own)) {
      return false;
    }
    return add(*earlier, 1, term, factor / (own * epilogue_of(product).beta), writer) && scale(product, own);
  }

  ops::Trace& trace_;
  Uses uses_;
  std::vector<bool> erased_;
};

/// BLAS has one addend and no bias. A bias takes that place if it is free, and else a pointwise step after the product.
void move_biases_out_of_blas(ops::Trace& trace) {
  for (size_t i = 0; i < trace.steps.size(); ++i) {
    Step& step = trace.steps[i];
    if (!is_blas(step) || !step.inputs[kBias].present()) {
      continue;
    }
    const TensorView out = step.outputs[0];
    const TensorView bias = std::exchange(step.inputs[kBias], {}).expand(out.shape);
    if (!step.inputs[kAddend].present()) {
      step.inputs[kAddend] = bias;
      epilogue_of(step).beta = 1;
      continue;
    }
    step.outputs[0] = trace.allocate(out);
    const kernels::Program sum{{{Instruction::Kind::Load, {0}},
                                {Instruction::Kind::Load, {1}},
                                {Instruction::Kind::Apply, {0, 1}, 0, &kernels::elementwise_op("add")}},
                               {2}};
    Step addition(ops::Pointwise(sum), {step.outputs[0], bias}, {out});
    addition.operators = {step.operators[0]};
    trace.steps.insert(trace.steps.begin() + static_cast<int64_t>(i) + 1, std::move(addition));
  }
}

}  // namespace

void accumulate_products(ops::Trace& trace) {
  Accumulator(trace).run();
  move_biases_out_of_blas(trace);
}

}  // namespace stillrun
