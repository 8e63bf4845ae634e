#include "runtime/exec/recorder.h"

#include <ATen/core/Tensor.h>

namespace stillrun {
namespace {

/// The name of each entry of the value table that is not a constant.
std::vector<std::string> name_values(const Plan& plan) {
  std::vector<std::string> names(plan.values.size());
  for (const Plan::Address& address : plan.in_arena) {
    names[address.value] = c10::str("arena+", address.offset);
  }
  for (const Plan::Address& address : plan.in_call) {
    const size_t arguments = plan.arguments.size();
    names[address.value] =
        (address.base < arguments ? c10::str("argument", address.base) : c10::str("result", address.base - arguments)) +
        (address.offset == 0 ? "" : c10::str("+", address.offset));
  }
  return names;
}

std::string describe(c10::ScalarType dtype, const Shape& shape) {
  return c10::str(c10::getDtypeNames(dtype).first, shape);
}

void add_once(std::vector<std::string>& names, const ops::Operator& op) {
  if (std::ranges::find(names, op.name.toQualString()) == names.end()) {
    names.emplace_back(op.name.toQualString());
  }
}

void credit(Report::Step& step, const ops::Operator& op) {
  add_once(step.ops, op);
  if (step.source.empty() && op.origin) {
    step.source = op.origin();
  }
}

/// Arithmetic on numbers and edits of containers cut a segment too, but are no work on tensors.
bool works_on_tensors(const Instruction& cut, const c10::IValue* registers) {
  if (!cut.op) {
    return false;
  }
  const c10::FunctionSchema* schema = cut.op->schema.get();
  if (cut.op->reads_no_data && (!schema || !holds_tensors(schema->arguments()[0].type()))) {
    return false;
  }
  bool reads_tensors = false;
  for (const ValueId id : cut.inputs) {
    for_each_tensor(registers[id], [&](const at::Tensor& /*tensor*/) { reads_tensors = true; });
  }
  return reads_tensors || (schema && std::ranges::any_of(schema->returns(), [](const c10::Argument& result) {
                             return holds_tensors(result.type());
                           }));
}

}  // namespace

void Recorder::add_nodes(const Plan& plan) {
  report_.arena_bytes = std::max(report_.arena_bytes, plan.layout.bytes);
  report_.live_bytes = std::max(report_.live_bytes, live_bytes(plan.blocks));
  const size_t first = report_.steps.size();
  for (size_t i = 0; i < plan.blocks.size(); ++i) {
    const Lifetime& block = plan.blocks[i];
    report_.blocks.push_back({plan.layout.offsets[i], block.bytes, first + block.first, first + block.last});
  }

  const std::vector<std::string> names = name_values(plan);
  auto loop = plan.loops.begin();
  for (size_t i = 0; i < plan.nodes.size(); ++i) {
    const ProcessedNode& node = plan.nodes[i];
    Report::Step& step = report_.steps.emplace_back();
    if (!node.kernel) {
      step = i == loop->begin ? Report::Step{.kernel = "loop", .output = c10::str(loop->trips, " trips")}
                              : Report::Step{"end_loop"};
      loop += i == loop->end ? 1 : 0;
      continue;
    }
    const Plan::Description& description = plan.descriptions[i];
    step.kernel = node.kernel->name();
    const std::optional<kernels::Packing> packing = node.kernel->packing();
    step.precision = packing ? name(packing->encoding.format) : c10::getDtypeNames(description.output.first).first;
    step.skips_rows = description.is_on_rows && node.kernel->skips_rows();
    step.reason = description.why_in_aten;
    step.output = names[node.first_output] + " " + describe(description.output.first, description.output.second);
    for (const auto& [dtype, shape] : description.inputs) {
      step.inputs.push_back(describe(dtype, shape));
    }
    for (const ops::Operator* op : description.operators) {
      credit(step, *op);
    }
  }
}

std::span<Report::Step> Recorder::steps_of(const std::shared_ptr<const Plan>& plan) {
  const auto [first, added] = first_steps_.emplace(plan, report_.steps.size());
  if (added) {
    add_nodes(*plan);
  }
  return std::span(report_.steps).subspan(first->second, plan->nodes.size());
}

std::optional<PrivateGenerator> Recorder::generator_for(Position position) const {
  const ops::Operator* op = code_.instructions[position].op.get();
  return op && !op->pure ? std::optional<PrivateGenerator>(generator_) : std::nullopt;
}

Report::Step* Recorder::fallback_of(Position position, std::string_view reason, const c10::IValue* registers) {
  const Instruction& cut = code_.instructions[position];
  if (!works_on_tensors(cut, registers)) {
    return nullptr;
  }
  const auto [index, added] = fallbacks_.emplace(position, report_.steps.size());
  if (added) {
    Report::Step& step = report_.steps.emplace_back(Report::Step{.kernel = "fallback", .reason = std::string(reason)});
    credit(step, *cut.op);
    add_once(report_.fallback_ops, *cut.op);
    for (const ValueId id : cut.inputs) {
      for_each_tensor(registers[id], [&](const at::Tensor& tensor) {
        const bool has_shape = tensor.defined() && !tensor.is_nested();
        step.inputs.push_back(has_shape ? describe(tensor.scalar_type(), tensor.sizes()) : "Tensor");
      });
    }
  }
  return &report_.steps[index->second];
}

Report Recorder::finish(int64_t timed_calls) {
  double total = 0;
  for (Report::Step& step : report_.steps) {
    step.microseconds = timed_calls > 0 ? step.microseconds / static_cast<double>(timed_calls) : 0;
    total += step.microseconds;
  }
  for (Report::Step& step : report_.steps) {
    step.share = total > 0 ? step.microseconds / total : 0;
  }
  return std::move(report_);
}

}  // namespace stillrun
