#include "ops/tensor/decline.h"
#include "runtime/program/operators.h"
#include "runtime/program/passes/passes.h"

namespace stillrun {
namespace {

class Folder {
 public:
  Folder(Graph& graph, const State& state, const Escapes* escapes, Evaluate evaluate)
      : graph_(graph), state_(state), escapes_(escapes), evaluate_(evaluate) {}

  void fold(Block& block) {
    std::vector<Node> kept;
    append(block, kept);
    block.nodes = std::move(kept);
  }

 private:
  std::optional<c10::IValue>& constant(ValueId id) { return graph_.values[id].constant; }

  void append(Block& block, std::vector<Node>& kept) {
    for (Node& node : block.nodes) {
      substitution_.apply(node.inputs);
      // A condition is None where it is read only after a raise.
      if (node.kind == Node::Kind::If && constant(node.inputs[0]).value_or(c10::IValue()).isBool()) {
        Block& taken = node.blocks[constant(node.inputs[0]).value().toBool() ? 0 : 1];
        append(taken, kept);
        for (size_t i = 0; i < node.outputs.size(); ++i) {
          substitution_.add(node.outputs[i], taken.results[i]);
        }
      } else if (!fold_attribute(node) && !fold_call(node)) {
        std::ranges::for_each(node.blocks, [&](Block& inner) { fold(inner); });
        kept.push_back(std::move(node));
      }
    }
    substitution_.apply(block.results);
  }

  bool fold_attribute(const Node& node) {
    if (node.kind != Node::Kind::GetAttr || !constant(node.inputs[0]) || !constant(node.inputs[0]).value().isObject()) {
      return false;
    }
    const ObjectPtr object = constant(node.inputs[0]).value().toObject();
    if (!state_.is_constant(object, node.attribute)) {
      return false;
    }
    constant(node.outputs[0]) = object->getAttr(node.attribute);
    return true;
  }

  /// A value that nothing can change, and that no caller gets to see.
  bool is_private(ValueId id) { return !is_mutable(graph_.values[id].type) || (escapes_ && !escapes_->escaping[id]); }

  bool fold_call(const Node& node) {
    if (!node.op || !node.op->pure || !std::ranges::all_of(node.outputs, [&](ValueId id) { return is_private(id); })) {
      return false;
    }
    ops::Stack stack;
    bool has_floats = false;
    for (const ValueId id : node.inputs) {
      if (!constant(id) || (constant(id).value().isPtrType() && !is_private(id))) {
        return false;
      }
      stack.push_back(constant(id).value());
      has_floats = has_floats || holds_floats(stack.back());
    }
    // A tensor made from nothing, or from integers, may take the default dtype of the call. Plans fold those.
    if (!has_floats && !node.op->reads_no_data &&
        std::ranges::any_of(node.outputs, [&](ValueId id) { return holds_tensors(graph_.values[id].type); })) {
      return false;
    }
    try {
      evaluate_(*node.op, stack);
    } catch (const ops::Declined&) {
      return false;  // It raises when, and if, a call gets there.
    }
    for (size_t i = 0; i < stack.size(); ++i) {
      constant(node.outputs[i]) = std::move(stack[i]);
    }
    return true;
  }

  static bool holds_floats(const c10::IValue& value) {
    return value.isTensor() ? value.toTensor().is_floating_point()
                            : value.isList() && std::ranges::any_of(value.toListRef(), holds_floats);
  }

  Graph& graph_;
  const State& state_;
  const Escapes* escapes_;
  Evaluate evaluate_;
  Substitution substitution_;
};

}  // namespace

void fold_constants(Graph& graph, const State& state, const Escapes* escapes, Evaluate evaluate) {
  Folder(graph, state, escapes, evaluate).fold(graph.body);
}

void copy_escaping_literals(Graph& graph, const Escapes& escapes, std::span<const ValueId> literals) {
  std::vector<Node> copies;
  for (const ValueId id : literals) {
    if (escapes.escaping[id] && !graph.values[id].constant.value().isNone()) {
      const ValueId original = graph.add(Value(graph.values[id]));
      graph.values[id].constant.reset();
      copies.push_back({.inputs = {original}, .outputs = {id}, .op = share(copy_operator())});
    }
  }
  graph.body.nodes.insert(graph.body.nodes.begin(), copies.begin(), copies.end());
}

}  // namespace stillrun
