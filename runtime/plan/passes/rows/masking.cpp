#include "runtime/plan/passes/rows/masking.h"

namespace stillrun::rows {
namespace {

using kernels::Instruction;

/// The axes along which some input changes.
Dims varying_axes(const Formula& formula, int64_t rank) {
  Dims axes;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const auto varies = [&](const TensorView& view) { return view.shape[axis] > 1 && view.strides[axis] != 0; };
    if (std::ranges::any_of(formula.inputs, varies)) {
      axes.push_back(axis);
    }
  }
  return axes;
}

class Matcher {
 public:
  Matcher(const ops::Step& step, const ops::Trace& trace, c10::function_ref<bool(const TensorView&)> is_known_early)
      : step_(step), program_(step.as<ops::Pointwise>()->program), trace_(trace), is_known_early_(is_known_early) {}

  std::optional<Masking> of_output(size_t output) const {
    std::optional<Masking> found = of_value(output, program_.results[output]);
    for (size_t other = 0; found && other < program_.results.size(); ++other) {
      found->is_of_the_mask.push_back(other != output && is_by_token(Formula(step_, program_.results[other])));
    }
    return found;
  }

 private:
  bool is_by_token(const Formula& formula) const {
    const int64_t rank = step_.outputs[0].rank();
    const Dims axes = varying_axes(formula, rank);
    return !axes.empty() && axes.size() <= 2 && axes.back() < rank - 1 &&
           std::ranges::all_of(formula.inputs, is_known_early_) && !ops::Pointwise(formula.program).along_rows();
  }

  std::optional<float> constant(uint16_t value) const {
    const Instruction& instruction = program_.instructions[value];
    if (instruction.kind != Instruction::Kind::Load) {
      return instruction.op ? std::nullopt : std::optional(instruction.constant);
    }
    TensorView view = step_.inputs[instruction.args[0]];
    if (!varying_axes(Formula(step_, value), view.rank()).empty()) {
      return std::nullopt;
    }
    while (view.rank() > 0) {
      view = view.select(0, 0);
    }
    const std::optional<at::Tensor> known = trace_.constant(view);
    return known ? std::optional(known->item<float>()) : std::nullopt;
  }

  std::optional<Masking> of_value(size_t output, uint16_t value) const {
    const Instruction& last = program_.instructions[value];
    const std::string_view name = last.op ? last.op->name : "";
    const auto& args = last.args;
    if (name == "masked_fill") {
      return with_mask(output, args[1], "eq", constant(args[2]));
    }
    if (name == "where") {
      return constant(args[2]) ? with_mask(output, args[0], "ne", constant(args[2]))
                               : with_mask(output, args[0], "eq", constant(args[1]));
    }
    for (int side = 0; name == "mul" && side < 2; ++side) {
      if (std::optional<Masking> found = with_mask(output, args[side], "ne", 0)) {
        return found;
      }
    }
    return std::nullopt;
  }

  /// A token is kept where `comparison` with 0 holds.
  std::optional<Masking> with_mask(size_t output, uint16_t mask, std::string_view comparison,
                                   std::optional<float> fill) const {
    Formula is_kept(step_, mask);
    const auto is_constant = [&](const TensorView& view) { return trace_.buffer(view).is_constant(); };
    if (!fill || !is_by_token(is_kept) || std::ranges::all_of(is_kept.inputs, is_constant)) {
      return std::nullopt;
    }
    const Shape& shape = step_.outputs[0].shape;
    const Dims axes = varying_axes(is_kept, shape.rank());
    for (TensorView& view : is_kept.inputs) {
      for (int64_t axis = shape.rank(); axis-- > 0;) {
        view = std::ranges::count(axes, axis) > 0 ? view : view.select(axis, 0);
      }
    }
    auto& instructions = is_kept.program.instructions;
    const auto zero = static_cast<uint16_t>(instructions.size());
    instructions.push_back({Instruction::Kind::Constant});
    instructions.push_back(
        {Instruction::Kind::Apply, {is_kept.program.results[0], zero}, 0, &kernels::elementwise_op(comparison)});
    is_kept.program.results[0] = zero + 1;
    const int64_t text = axes.size() == 2 ? axes[0] : -1;
    return Masking{
        output, *fill, std::move(is_kept), {text, axes.back()}, {text < 0 ? 1 : shape[text], shape[axes.back()]}};
  }

  const ops::Step& step_;
  const kernels::Program& program_;
  const ops::Trace& trace_;
  c10::function_ref<bool(const TensorView&)> is_known_early_;
};

}  // namespace

Formula::Formula(const ops::Step& step, uint16_t value) {
  const auto& all = step.as<ops::Pointwise>()->program.instructions;
  std::vector<bool> is_needed(value + 1);
  is_needed[value] = true;
  for (int i = value; i >= 0; --i) {
    for (int operand = 0; is_needed[i] && all[i].op && operand < all[i].op->arity; ++operand) {
      is_needed[all[i].args[operand]] = true;
    }
  }
  std::vector<uint16_t> places(value + 1);
  for (int i = 0; i <= value; ++i) {
    if (!is_needed[i]) {
      continue;
    }
    places[i] = program.instructions.size();
    Instruction& own = program.instructions.emplace_back(all[i]);
    if (own.kind == Instruction::Kind::Load) {
      inputs.push_back(step.inputs[std::exchange(own.args[0], inputs.size())]);
    }
    for (int operand = 0; own.op && operand < own.op->arity; ++operand) {
      own.args[operand] = places[own.args[operand]];
    }
  }
  program.results = {places[value]};
}

bool Formula::operator==(const Formula& other) const {
  return std::ranges::equal(inputs, other.inputs) &&
         std::ranges::equal(program.instructions, other.program.instructions, ops::is_same);
}

std::optional<Masking> masking_of(const ops::Step& step, const ops::Trace& trace,
                                  c10::function_ref<bool(const TensorView&)> is_known_early) {
  std::optional<Masking> found;
  for (size_t output = 0; step.as<ops::Pointwise>() && !found && output < step.outputs.size(); ++output) {
    found = Matcher(step, trace, is_known_early).of_output(output);
  }
  return found;
}

}  // namespace stillrun::rows
