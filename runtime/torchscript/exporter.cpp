// Translates our graphs to TorchScript's, for format 1.

#include <cmath>

#include "runtime/torchscript/modules.h"
#include "runtime/torchscript/origin.h"
#include "runtime/torchscript/torchscript.h"

namespace stillrun {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;
using JitValues = std::vector<jit::Value*>;

/// An archive holds a graph as source text, from which not every literal reads back as it was.
bool reads_back(const c10::IValue& value) {
  if (value.isString()) {
    return std::ranges::all_of(value.toStringRef(),
                               [](char c) { return c >= ' ' && c <= '~' && c != '\\' && c != '"'; });
  }
  if (value.isDouble()) {
    return std::isnormal(value.toDouble()) || (value.toDouble() == 0 && !std::signbit(value.toDouble()));
  }
  return value.isNone() || value.isBool() || (value.isInt() && value.toInt() != std::numeric_limits<int64_t>::min());
}

class Exporter {
 public:
  Exporter(const Graph& source, jit::Module& module)
      : source_(source), module_(module), values_(source.values.size()) {}

  std::shared_ptr<jit::Graph> run() {
    values_[0] = graph_->addInput("self")->setType(module_.type());
    for (size_t i = 0; i < source_.body.parameters.size(); ++i) {
      const c10::Argument& argument = source_.schema.arguments()[i];
      values_[source_.body.parameters[i]] = graph_->addInput(argument.name())->setType(argument.type());
    }
    for (ValueId id = 1; id < values_.size(); ++id) {
      if (const std::optional<c10::IValue>& constant = source_.values[id].constant) {
        values_[id] = reads_back(*constant) ? graph_->insertConstant(*constant) : as_attribute(id, *constant);
      }
    }
    translate(source_.body, graph_->block());
    return graph_;
  }

 private:
  jit::Value* as_attribute(ValueId id, const c10::IValue& constant) {
    const std::string name = c10::str("_constant", id);
    module_.register_attribute(name, source_.values[id].type, constant);
    return graph_->insertGetAttr(values_[0], name);
  }

  JitValues find(const Values& ids) const {
    JitValues values;
    std::ranges::for_each(ids, [&](ValueId id) { values.push_back(values_[id]); });
    return values;
  }

  void translate(const Block& block, jit::Block* target) {
    const jit::WithInsertPoint end(target);
    for (const Node& node : block.nodes) {
      const JitValues outputs = translate(node);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        values_[node.outputs[i]] = outputs.at(i);
      }
    }
    std::ranges::for_each(find(block.results), [&](jit::Value* result) { target->registerOutput(result); });
  }

  JitValues translate(const Node& node) {
    if (node.kind == Node::Kind::GetAttr) {
      return {graph_->insertGetAttr(values_[0], node.attribute)};
    }
    if (node.op && node.op->schema) {
      return call(*node.op, find(node.inputs), node.outputs.size());
    }
    const c10::Symbol kind = node.op ? node.op->name : node.kind == Node::Kind::If ? prim::If : prim::Loop;
    jit::Node* made = graph_->insertNode(graph_->create(kind, find(node.inputs), 0));
    for (const Block& block : node.blocks) {
      jit::Block* inner = made->addBlock();
      for (const ValueId id : block.parameters) {
        values_[id] = inner->addInput()->setType(source_.values[id].type);
      }
      translate(block, inner);
    }
    std::ranges::for_each(node.outputs, [&](ValueId id) { made->addOutput()->setType(source_.values[id].type); });
    return made->outputs().vec();
  }

  /// TorchScript chooses the overload by the types, as it will again when it reads the archive.
  JitValues call(const ops::Operator& op, const JitValues& inputs, size_t results) {
    std::vector<jit::NamedValue> positional;
    std::vector<jit::NamedValue> keywords;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const c10::Argument& argument = op.schema->arguments()[i];
      argument.kwarg_only() ? keywords.emplace_back(argument.name(), inputs[i]) : positional.emplace_back(inputs[i]);
    }
    const bool views_bits = op.name == c10::aten::view && op.schema->overload_name() == "dtype";
    const c10::Symbol name = views_bits ? c10::Symbol::fromQualString("stillrun::_view_as_dtype") : op.name;
    jit::Value* result = graph_->insert(name, positional, keywords, range_of(op.origin ? op.origin() : ""));
    if (results == 1) {
      return {result};
    }
    JitValues parts = result->node()->inputs().vec();  // Several results, or none, come as a tuple.
    result->node()->destroy();
    return parts;
  }

  const Graph& source_;
  jit::Module& module_;
  std::shared_ptr<jit::Graph> graph_ = std::make_shared<jit::Graph>();
  JitValues values_;
};

}  // namespace

ObjectPtr write_out(const Program& program) {
  if (program.is_script) {
    return program.root;
  }
  jit::Module module = empty_module("Program");
  const c10::ClassType& type = *program.root->type();
  for (size_t slot = 0; slot < type.numAttributes(); ++slot) {
    module.register_attribute(type.getAttributeName(slot), type.getAttribute(slot), program.root->getSlot(slot));
  }
  for (const Graph& method : program.methods) {
    add_method(module, Exporter(method, module).run(), method.schema);
  }
  return module._ivalue();
}

}  // namespace stillrun
