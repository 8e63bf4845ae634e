#include "runtime/program/passes/passes.h"

namespace stillrun {
namespace {

bool returns_first_input(const Node& node) {
  const c10::FunctionSchema* schema = node.op && node.op->name.is_aten() ? node.op->schema.get() : nullptr;
  if (!schema || schema->returns().size() != 1 || node.inputs.empty() || !node.op->access[0].written) {
    return false;
  }
  const c10::AliasInfo* result = schema->returns()[0].alias_info();
  return result && result->isWrite() && result->beforeSets() == schema->arguments()[0].alias_info()->beforeSets();
}

void forward(Block& block, Substitution& substitution) {
  for (Node& node : block.nodes) {
    substitution.apply(node.inputs);
    for (Block& inner : node.blocks) {
      forward(inner, substitution);
    }
    if (returns_first_input(node)) {
      substitution.add(node.outputs[0], node.inputs[0]);
    }
    for (size_t i = node.kind == Node::Kind::Loop ? node.outputs.size() : 0; i-- > 0;) {
      Block& body = node.blocks[0];
      if (body.results[i + 1] == body.parameters[i + 1]) {
        substitution.add(body.parameters[i + 1], node.inputs[i + 2]);
        substitution.add(node.outputs[i], node.inputs[i + 2]);
        node.inputs.erase(node.inputs.begin() + i + 2);
        node.outputs.erase(node.outputs.begin() + i);
        body.parameters.erase(body.parameters.begin() + i + 1);
        body.results.erase(body.results.begin() + i + 1);
      }
    }
  }
  substitution.apply(block.results);
}

}  // namespace

void forward_identities(Graph& graph) {
  Substitution substitution;
  forward(graph.body, substitution);
  // A body was walked before its loop dropped any parameter.
  for_each_node(graph.body, [&](Node& node) {
    substitution.apply(node.inputs);
    for (Block& inner : node.blocks) {
      substitution.apply(inner.results);
    }
  });
}

}  // namespace stillrun
