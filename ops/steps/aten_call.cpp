#include "ops/steps/aten_call.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "ops/tensor/header.h"

namespace stillrun::ops {
namespace {

class AtenKernel final : public kernels::Kernel {
 public:
  AtenKernel(const Step& step, size_t first_header)
      : call_(*step.as<AtenCall>()), inputs_(step.inputs.size()), first_header_(first_header) {
    specs_.assign(step.inputs.begin(), step.inputs.end());
    specs_.insert(specs_.end(), step.outputs.begin(), step.outputs.end());
  }

  void run(const kernels::Operands& operands) const override {
    std::vector<c10::IValue> stack = call_.arguments;
    for (size_t i = 0; i < specs_.size(); ++i) {
      at::Tensor& header = operands.headers[first_header_ + i];
      if (!header.defined()) {
        header = make_header(hollow_storage(specs_[i].span_bytes()), specs_[i]);
      }
      point_at(header, i < inputs_ ? operands.inputs[i] : operands.outputs[i - inputs_]);
      if (i < call_.positions.size()) {
        place(header, call_.positions[i], stack);
      }
    }
    call_.op->callBoxed(stack);
    for (size_t i = call_.positions.size(); i < specs_.size(); ++i) {
      const at::Tensor &result = stack[i - inputs_].toTensor(), &output = operands.headers[first_header_ + i];
      TORCH_CHECK(result.sizes() == output.sizes(), "stillrun: a bug in the planner. ", call_.op->operator_name(),
                  " gave shape ", result.sizes(), ", where the plan has ", output.sizes());
      output.copy_(result);
    }
  }

  std::string_view name() const override { return "aten"; }

 private:
  static void place(const at::Tensor& header, AtenCall::Position position, std::vector<c10::IValue>& stack) {
    c10::IValue& argument = stack[position.argument];
    if (position.item < 0) {
      argument = header;
      return;
    }
    if (argument.use_count() > 1) {  // It is still the list that all calls share.
      argument = argument.toList().copy();
    }
    argument.toList().set(position.item, header);
  }

  AtenCall call_;
  std::vector<TensorSpec> specs_;
  size_t inputs_, first_header_;
};

}  // namespace

AtenCall::AtenCall(std::shared_ptr<const c10::OperatorHandle> op, std::vector<c10::IValue> arguments,
                   Positions positions)
    : Work(kKind), op(std::move(op)), arguments(std::move(arguments)), positions(std::move(positions)) {
  for (c10::IValue& argument : this->arguments) {
    if (argument.isList()) {
      argument = argument.toList().copy();
    }
  }
}

bool AtenCall::operands_fit(const Step& step) const {
  const auto is_vacant = [&](Position at) {
    const c10::IValue& argument = arguments.at(at.argument);
    return (at.item < 0 ? argument : argument.toListRef().at(at.item)).isNone();
  };
  const bool returns_results = positions.size() == step.inputs.size();
  return (returns_results ? op->schema().returns().size() : positions.size() - step.inputs.size()) ==
             step.outputs.size() &&
         arguments.size() == op->schema().arguments().size() && std::ranges::all_of(positions, is_vacant) &&
         std::ranges::none_of(arguments, [](const c10::IValue& x) { return x.isList() && x.use_count() > 1; });
}

void AtenCall::print(std::ostream& out) const {
  out << ' ' << op->operator_name();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isScalar() || arguments[i].isIntList() || arguments[i].isString()) {
      out << ' ' << op->schema().arguments()[i].name() << '=' << arguments[i];
    }
  }
}

kernels::KernelPtr AtenCall::lower(const Step& step, Lowering& lowering) const {
  const size_t headers = step.inputs.size() + step.outputs.size();
  return std::make_unique<AtenKernel>(step, std::exchange(lowering.headers, lowering.headers + headers));
}

}  // namespace stillrun::ops
