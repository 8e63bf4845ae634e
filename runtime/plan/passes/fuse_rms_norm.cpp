#include "ops/steps/pointwise.h"
#include "ops/steps/reduce.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using kernels::Instruction;
using ops::Step;

/// Null unless the step applies just that operator, in float32.
const kernels::Program* program_of(const Step& step, std::string_view op, size_t inputs) {
  const auto* pointwise = step.as<ops::Pointwise>();
  const bool is_it = pointwise && step.has_inputs(inputs) && step.outputs[0].dtype == c10::kFloat &&
                     std::ranges::count_if(pointwise->program.instructions, &Instruction::op) == 1 &&
                     pointwise->program.instructions.back().op == &kernels::elementwise_op(op);
  return is_it ? &pointwise->program : nullptr;
}

class Matcher {
 public:
  explicit Matcher(ops::Trace& trace) : trace_(trace), uses_(trace) {}

  /// The steps of `x * rsqrt(mean(square(x)) + epsilon)`, from the last back, where input `place` of the last is x.
  /// Empty if it is anything else.
  c10::SmallVector<int, 5> chain_to(int index, size_t place) const {
    const TensorView& x = trace_.steps[index].inputs[place];
    const TensorView& factor = trace_.steps[index].inputs[1 - place];
    c10::SmallVector<int, 5> chain{index};
    const auto extend = [&](const TensorView& view) {
      const int writer = uses_.private_writer(trace_, view, chain.back());
      const bool is_by_row = writer >= 0 && view.is_contiguous() && trace_.steps[writer].outputs[0].is_contiguous();
      chain.push_back(writer);
      return is_by_row ? &trace_.steps[writer] : nullptr;
    };
    const Step* root = x.rank() > 0 && factor.stride(-1) == 0 ? extend(factor.select(-1, 0)) : nullptr;
    const Step* sum = root && program_of(*root, "rsqrt", 1) ? extend(root->inputs[0]) : nullptr;
    const Step* mean = sum && program_of(*sum, "add", 1) && epsilon_of(*sum) ? extend(sum->inputs[0]) : nullptr;
    const auto* reduce = mean ? mean->as<ops::Reduce>() : nullptr;
    if (!reduce || reduce->reduction != kernels::Reduce::Kind::Mean) {
      return {};
    }
    const int squarer = uses_.private_writer(trace_, mean->inputs[0], chain.back());
    if (squarer < 0 || !program_of(trace_.steps[squarer], "square", 1) || trace_.steps[squarer].inputs[0] != x ||
        mean->inputs[0].reshape(x.shape) != trace_.steps[squarer].outputs[0] ||
        mean->inputs[0].shape[-1] != x.shape[-1]) {
      return {};
    }
    chain.push_back(squarer);
    return chain;
  }

  static const Instruction* epsilon_of(const Step& sum) {
    const auto& instructions = sum.as<ops::Pointwise>()->program.instructions;
    const auto* found = std::ranges::find(instructions, Instruction::Kind::Constant, &Instruction::kind);
    return found == instructions.end() ? nullptr : found;
  }

 private:
  const ops::Trace& trace_;
  Uses uses_;
};

}  // namespace

void fuse_rms_norm(ops::Trace& trace) {
  const Matcher matcher(trace);
  std::vector<bool> erased(trace.steps.size());
  for (int index = 0; index < std::ssize(trace.steps); ++index) {
    Step& step = trace.steps[index];
    for (size_t place = 0; place < 2 && program_of(step, "mul", 2); ++place) {
      const c10::SmallVector<int, 5> chain = matcher.chain_to(index, place);
      if (chain.empty()) {
        continue;
      }
      step.as<ops::Pointwise>()->program = {
          {{Instruction::Kind::Load, {0}},
           *Matcher::epsilon_of(trace.steps[chain[2]]),
           {Instruction::Kind::Apply, {0, 1}, 0, &kernels::elementwise_op("rms_normalize")}},
          {2}};
      step.inputs.erase(step.inputs.begin() + (1 - place));
      for (const int part : std::span(chain).subspan(1)) {
        step.operators.insert(step.operators.begin(), trace.steps[part].operators.begin(),
                              trace.steps[part].operators.end());
        erased[part] = true;
      }
    }
  }
  erase_steps(trace, erased);
}

}  // namespace stillrun
