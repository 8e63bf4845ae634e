#include "runtime/program/passes/passes.h"

#include "runtime/program/program.h"

namespace stillrun {
namespace {

std::vector<size_t> edited_arguments(const Graph& graph, const Escapes& escapes) {
  std::vector<size_t> edited;
  for (size_t i = 0; i < graph.body.parameters.size(); ++i) {
    if (escapes.written[graph.body.parameters[i]] &&
        graph.schema.arguments()[i].type()->kind() != c10::TypeKind::TensorType) {
      edited.push_back(i);
    }
  }
  return edited;
}

void check(const Graph& graph, bool verifies, std::string_view after) {
  if (verifies) {
    verify(graph, after);
  }
}

/// Simplifies the methods as far as needs no knowledge of the state, and then finds that.
std::vector<Escapes> analyze(std::span<Graph> methods, State& state, Evaluate evaluate, bool verifies) {
  std::vector<Escapes> analyses;
  for (Graph& graph : methods) {
    std::vector<ValueId> literals;
    for (ValueId id = 0; id < graph.values.size(); ++id) {
      if (graph.values[id].constant && !graph.values[id].constant->isObject() && is_mutable(graph.values[id].type)) {
        literals.push_back(id);
      }
    }
    check(graph, verifies, "importing");
    forward_identities(graph);
    check(graph, verifies, "forward_identities");
    fold_constants(graph, state, nullptr, evaluate);  // Writes in branches that are never taken must not count.
    check(graph, verifies, "fold_constants");
    copy_escaping_literals(graph, find_escapes(graph), literals);
    check(graph, verifies, "copy_escaping_literals");
    analyses.push_back(find_escapes(graph));
  }
  state.analyze(methods, analyses);
  return analyses;
}

}  // namespace

State find_state(std::vector<Graph> methods, Evaluate evaluate) {
  State state(methods);
  analyze(methods, state, evaluate, /*verifies=*/false);
  return state;
}

Optimized optimize(std::span<Graph> methods, Evaluate evaluate, bool verifies) {
  State state(methods);
  const std::vector<Escapes> analyses = analyze(methods, state, evaluate, verifies);
  Optimized result{state.is_written()};
  for (size_t i = 0; i < methods.size(); ++i) {
    fold_constants(methods[i], state, &analyses[i], evaluate);
    check(methods[i], verifies, "fold_constants");
    remove_dead_code(methods[i]);
    check(methods[i], verifies, "remove_dead_code");
    result.edited.push_back(edited_arguments(methods[i], analyses[i]));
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
