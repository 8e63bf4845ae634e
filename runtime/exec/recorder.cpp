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

}  // namespace

void Recorder::add_nodes(const Plan& plan) {
  report_.arena_bytes = std::max(report_.arena_bytes, plan.layout.bytes);
  report_.live_bytes = std::max(report_.live_bytes, live_bytes(plan.blocks));
  const std::vector<std::string> names = name_values(plan);
  auto loop = plan.loops.begin();
  for (size_t i = 0; i < plan.nodes.size(); ++i) {
    const ProcessedNode& node = plan.nodes[i];
    if (!node.kernel) {
      report_.steps.push_back(i == loop->begin ? Report::Step{"loop", {}, c10::str(loop->trips, " trips")}
                                               : Report::Step{"end_loop"});
      loop += i == loop->end ? 1 : 0;
      continue;
    }
    const Plan::Description& description = plan.descriptions[i];
    Report::Step step{
        std::string(node.kernel->name()),
        {},
        c10::str(names[node.first_output], " ", c10::getDtypeNames(description.dtype).first, description.shape)};
    for (const c10::Symbol name : description.operators) {
      if (std::ranges::find(step.ops, name.toQualString()) == step.ops.end()) {
        step.ops.emplace_back(name.toQualString());
      }
    }
    report_.steps.push_back(std::move(step));
  }
}

void Recorder::add(const std::shared_ptr<const Plan>& plan, const Code& code, const c10::IValue* registers) {
  if (plans_.insert(plan).second) {
    add_nodes(*plan);
  }
  if (plan->end == code.end() || !code.instructions[plan->end].op || !cuts_.insert(plan->end).second) {
    return;
  }
  // Arithmetic on numbers and edits of containers cut a segment too, but are no work on tensors.
  const Instruction& cut = code.instructions[plan->end];
  const bool on_tensors =
      std::ranges::any_of(cut.inputs,
                          [&](ValueId id) { return registers[id].isTensor() || registers[id].isTensorList(); }) ||
      (cut.op->schema && std::ranges::any_of(cut.op->schema->returns(),
                                             [](const c10::Argument& result) { return holds_tensors(result.type()); }));
  const bool on_containers =
      cut.op->reads_no_data && (!cut.op->schema || !holds_tensors(cut.op->schema->arguments()[0].type()));
  if (on_tensors && !on_containers) {
    const std::string name = cut.op->name.toQualString();
    report_.steps.push_back({"fallback", {name}});
    if (std::ranges::find(report_.fallback_ops, name) == report_.fallback_ops.end()) {
      report_.fallback_ops.push_back(name);
    }
  }
}

}  // namespace stillrun
