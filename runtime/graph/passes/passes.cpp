#include "runtime/graph/passes/passes.h"

namespace stillrun {
namespace {

std::vector<size_t> edited_arguments(const Graph& graph, const Exposure& exposure) {
  std::vector<size_t> edited;
  for (size_t i = 0; i < graph.body.parameters.size(); ++i) {
    if (exposure.written[graph.body.parameters[i]] &&
        graph.schema.arguments()[i].type()->kind() != c10::TypeKind::TensorType) {
      edited.push_back(i);
    }
  }
  return edited;
}

}  // namespace

Optimized optimize(std::span<Graph> methods) {
  State state(methods);
  std::vector<Exposure> exposures;
  for (Graph& graph : methods) {
    std::vector<ValueId> literals;
    for (ValueId id = 0; id < graph.values.size(); ++id) {
      if (graph.values[id].constant && !graph.values[id].constant->isObject() && is_mutable(graph.values[id].type)) {
        literals.push_back(id);
      }
    }
    forward_identities(graph);
    fold_constants(graph, state, nullptr);  // Writes in branches that are never taken must not count.
    copy_exposed_literals(graph, find_exposure(graph), literals);
    exposures.push_back(find_exposure(graph));
  }
  state.analyze(methods, exposures);
  Optimized result{state.is_written()};
  for (size_t i = 0; i < methods.size(); ++i) {
    fold_constants(methods[i], state, &exposures[i]);
    remove_dead_code(methods[i]);
    result.edited.push_back(edited_arguments(methods[i], exposures[i]));
  }
  return result;
}

const c10::IValue* constant_argument(const Graph& graph, const Node& node, std::string_view name) {
  const std::optional<int> index =
      node.op && node.op->schema ? node.op->schema->argumentIndexWithName(name) : std::nullopt;
  if (!index) {
    return nullptr;
  }
  const std::optional<c10::IValue>& constant = graph.values[node.inputs[*index]].constant;
  return constant ? &*constant : nullptr;
}

bool behaves_as_in_training(const Graph& graph) {
  bool found = false;
  for_each_node(graph.body, [&](const Node& node) {
    const auto holds = [&](std::string_view name, const c10::IValue& value) {
      const c10::IValue* given = constant_argument(graph, node, name);
      return given && !given->isTensor() && *given == value;
    };
    const bool drops = holds("train", true) && !holds("p", 0.0) && !holds("dropout", 0.0);
    found = found || drops || (holds("training", true) && !holds("running_mean", c10::IValue()));
  });
  return found;
}

const ops::Operator* unavoidable_refusal(const Graph& graph) {
  const auto found =
      std::ranges::find_if(graph.body.nodes, [](const Node& node) { return node.op && node.op->refusal; });
  return found == graph.body.nodes.end() ? nullptr : found->op.get();
}

ValueId Substitution::operator()(ValueId id) const {
  for (auto found = replacements_.find(id); found != replacements_.end(); found = replacements_.find(id)) {
    id = found->second;
  }
  return id;
}

void Substitution::apply(Values& values) const {
  for (ValueId& id : values) {
    id = (*this)(id);
  }
}

}  // namespace stillrun
