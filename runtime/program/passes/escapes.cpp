#include "runtime/program/passes/passes.h"

namespace stillrun {
namespace {

class Analysis {
 public:
  explicit Analysis(const Graph& graph)
      : graph_(graph),
        reaches_(graph.values.size()),
        nests_(graph.values.size()),
        edited_(graph.values.size()),
        result_{std::vector<bool>(graph.values.size())} {
    result_.escaping = result_.written;
    for_each_node(graph.body, [&](const Node& node) { visit(node); });
    result_.escaping[graph.body.results[0]] = true;
    for (const ValueId parameter : graph.body.parameters) {
      result_.escaping[parameter] = true;  // The caller sees what is put in a list that it passed.
    }
    // What is put in an attribute's container may be written under any other name that the attribute has.
    spread(edited_, nests_);
    std::ranges::for_each(attributes_, [&](ValueId id) {
      if (edited_[id]) {
        write(id);
      }
    });
    spread(result_.written, reaches_);
    spread(result_.escaping, reaches_);
    for (ValueId id = 0; id < edited_.size(); ++id) {
      if (edited_[id]) {
        write(id);
      }
    }
  }

  Escapes take() { return std::move(result_); }

 private:
  bool is_container(ValueId id) const {
    const c10::TypePtr& type = graph_.values[id].type;
    return is_mutable(type) && !type->isSubtypeOf(*c10::OptionalType::ofTensor());
  }

  /// `from` may be, view or hold `to`. What is put in a container shows through its other names, so those go both ways.
  void link(ValueId from, ValueId to) {
    if (is_mutable(graph_.values[from].type) && is_mutable(graph_.values[to].type)) {
      reaches_[from].push_back(to);
      if (is_container(from) && is_container(to)) {
        reaches_[to].push_back(from);
        nests_[from].push_back(to);
      }
    }
  }

  void write(ValueId id) { result_.written[id] = result_.escaping[id] = true; }

  /// In training the norms update their statistics, though their schemas do not say so.
  void write_statistics(const Node& node) {
    const c10::FunctionSchema* schema = node.op->schema.get();
    const int mean = schema ? schema->argumentIndexWithName("running_mean").value_or(-1) : -1;
    const c10::IValue* training = constant_argument(graph_, node, "training");
    if (mean >= 0 && (!training || training->toBool())) {
      write(node.inputs[mean]);
      write(node.inputs[mean + 1]);
    }
  }

  void visit_call(const Node& node) {
    write_statistics(node);
    Values written;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.op->access[i].written) {
        written.push_back(node.inputs[i]);
      }
    }
    for (const ValueId id : written) {
      if (node.op->reads_no_data) {
        edited_[id] = true;
      } else {
        write(id);
      }
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.op->access[i].aliased) {
        std::ranges::for_each(node.outputs, [&](ValueId output) { link(output, node.inputs[i]); });
        std::ranges::for_each(written, [&](ValueId target) { link(target, node.inputs[i]); });
      }
    }
  }

  void visit(const Node& node) {
    switch (node.kind) {
      case Node::Kind::Call:
        visit_call(node);
        break;
      case Node::Kind::GetAttr:
        attributes_.push_back(node.outputs[0]);
        if (!graph_.values[node.inputs[0]].constant) {
          link(node.outputs[0], node.inputs[0]);
        }
        break;
      case Node::Kind::SetAttr:
        write(node.inputs[1]);  // Whoever reads the attribute next may write to it.
        break;
      case Node::Kind::If:
        for (size_t i = 0; i < node.outputs.size(); ++i) {
          link(node.outputs[i], node.blocks[0].results[i]);
          link(node.outputs[i], node.blocks[1].results[i]);
        }
        break;
      case Node::Kind::Loop:
        for (size_t i = 0; i < node.outputs.size(); ++i) {
          const ValueId carried = node.blocks[0].parameters[i + 1];
          link(carried, node.inputs[i + 2]);
          link(carried, node.blocks[0].results[i + 1]);
          link(node.outputs[i], carried);
        }
        break;
    }
  }

  const Graph& graph_;
  std::vector<Values> reaches_;
  std::vector<Values> nests_;  // The part of `reaches_` between containers.
  std::vector<bool> edited_;   // Containers whose items are added or removed, which writes to none of the items.
  Values attributes_;
  Escapes result_;
};

}  // namespace

Escapes find_escapes(const Graph& graph) {
  return Analysis(graph).take();
}

}  // namespace stillrun
