// Translates TorchScript's graphs to ours.

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/passes/autocast.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "runtime/support/modes.h"
#include "runtime/torchscript/operators.h"
#include "runtime/torchscript/torchscript.h"

namespace stillrun {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;

bool enters_autocast(jit::Block* block) {
  return std::any_of(block->nodes().begin(), block->nodes().end(), [](jit::Node* node) {
    return (node->kind() == prim::Enter && node->input()->type()->str().ends_with(".autocast")) ||
           std::ranges::any_of(node->blocks(), enters_autocast);
  });
}

/// PyTorch's own set modes of the thread, which a call restores anyway.
bool needs_unwinding(const jit::Value* manager) {
  return !manager->type()->str().starts_with("__torch__.torch.");
}

/// `with` calls two methods of its object. In between, an error must call the second too.
void expand_with(jit::Block* block) {
  for (auto it = block->nodes().begin(); it != block->nodes().end(); ++it) {
    std::ranges::for_each(it->blocks(), expand_with);
    if (it->kind() != prim::Enter && it->kind() != prim::Exit) {
      continue;
    }
    jit::Graph& graph = *block->owningGraph();
    const jit::WithInsertPoint before(*it);
    jit::Node* call = graph.create(prim::CallMethod, {it->input(0)});
    call->s_(c10::attr::name, it->kind() == prim::Enter ? "__enter__" : "__exit__");
    while (it->kind() == prim::Exit && call->inputs().size() < 4) {
      call->addInput(graph.insertConstant(c10::IValue()));
    }
    it->output()->replaceAllUsesWith(graph.insertNode(call)->output()->setType(it->output()->type()));
    if (needs_unwinding(it->input(0))) {
      jit::Node* mark = graph.create(it->kind() == prim::Enter ? entered_mark() : leaving_mark(), {it->input(0)}, 0);
      it->kind() == prim::Enter ? mark->insertAfter(call) : mark->insertBefore(call);
    }
    it.destroyCurrent();
  }
}

class Importer {
 public:
  explicit Importer(Graph& graph) : graph_(graph) {}

  /// Appends the nodes of a graph to `block`, and gives its results.
  Values inline_graph(jit::Graph& original, c10::ArrayRef<ValueId> inputs, Block& block) {
    const std::shared_ptr<jit::Graph> source = original.copy();
    sources_.push_back(source);
    jit::Inline(*source);
    if (enters_autocast(source->block())) {
      jit::Autocast(source);
    }
    expand_with(source->block());
    jit::Inline(*source);
    for (size_t i = 0; i < inputs.size(); ++i) {
      ids_[source->inputs()[i]] = inputs[i];
    }
    for (jit::Node* node : source->nodes()) {
      translate(node, block);
    }
    return find(source->outputs());
  }

  /// Calls `function` between the hooks that eager runs around `forward`.
  ValueId inline_with_hooks(const jit::Function& function, const c10::ClassType& type, Values inputs, Block& block) {
    const auto hook = [&](jit::Function* callee, std::optional<ValueId> output) {
      jit::Graph& source = *jit::toGraphFunction(*callee).graph();
      const ValueId packed = graph_.add({source.inputs()[1]->type()});
      const size_t count = inputs.size() - 1;
      block.nodes.push_back({.inputs = {inputs.begin() + 1, inputs.end()},
                             .outputs = {packed},
                             .op = share(tuple_operator(source.inputs()[1]->type(), count))});
      const ValueId result =
          inline_graph(source, output ? Values{inputs[0], packed, *output} : Values{inputs[0], packed}, block)[0];
      return graph_.values[result].type->kind() == c10::TypeKind::NoneType ? std::nullopt : std::optional(result);
    };
    for (jit::Function* callee : type.getForwardPreHooks()) {
      const std::optional<ValueId> result = hook(callee, std::nullopt);
      if (result && graph_.values[*result].type->kind() == c10::TypeKind::TupleType) {
        for (size_t i = 1; i < inputs.size(); ++i) {
          inputs[i] = graph_.add({graph_.values[inputs[i]].type});
        }
        block.nodes.push_back({.inputs = {*result},
                               .outputs = {inputs.begin() + 1, inputs.end()},
                               .op = share(unpack_operator(prim::TupleUnpack, inputs.size() - 1))});
      } else if (result) {
        inputs[1] = *result;
      }
    }
    ValueId output = inline_graph(*jit::toGraphFunction(function).graph(), inputs, block)[0];
    for (jit::Function* callee : type.getForwardHooks()) {
      output = hook(callee, output).value_or(output);
    }
    return output;
  }

 private:
  Values find(c10::ArrayRef<jit::Value*> values) const {
    Values result;
    for (jit::Value* value : values) {
      result.push_back(ids_.at(value));
    }
    return result;
  }

  Values define(c10::ArrayRef<jit::Value*> values) {
    for (jit::Value* value : values) {
      ids_[value] = graph_.add({value->type()});
    }
    return find(values);
  }

  Block translate(jit::Block* source) {
    Block block{define(source->inputs())};
    for (jit::Node* node : source->nodes()) {
      translate(node, block);
    }
    block.results = find(source->outputs());
    return block;
  }

  void translate_fork(jit::Node* node, Block& block) {
    const ValueId result = inline_graph(*node->g(c10::attr::Subgraph), find(node->inputs()), block)[0];
    forked_[node->output()] = result;
    if (std::ranges::all_of(node->output()->uses(),
                            [](const jit::Use& use) { return use.user->kind() == c10::aten::wait; })) {
      return;
    }
    block.nodes.push_back({.inputs = {result},
                           .outputs = define(node->outputs()),
                           .op = share(completed_future_operator(graph_.values[result].type))});
  }

  void translate(jit::Node* node, Block& block) {
    const c10::Symbol kind = node->kind();
    if (kind == prim::Constant || kind == prim::Uninitialized) {
      const c10::IValue value = jit::toIValue(node->output()).value_or(c10::IValue());
      ids_[node->output()] = graph_.add({node->output()->type(), value});
    } else if (kind == prim::unchecked_cast || kind == prim::unchecked_unwrap_optional) {
      ids_[node->output()] = ids_.at(node->input());
    } else if (kind == prim::fork) {
      translate_fork(node, block);
    } else if (kind == c10::aten::wait && forked_.contains(node->input())) {
      ids_[node->output()] = forked_.at(node->input());
    } else {
      Node result{.inputs = find(node->inputs())};
      if (kind == prim::If || kind == prim::Loop) {
        result.kind = kind == prim::If ? Node::Kind::If : Node::Kind::Loop;
        for (jit::Block* inner : node->blocks()) {
          result.blocks.push_back(translate(inner));
        }
      } else if (kind == prim::GetAttr || kind == prim::SetAttr) {
        result.kind = kind == prim::GetAttr ? Node::Kind::GetAttr : Node::Kind::SetAttr;
        result.attribute = node->s(c10::attr::name);
      } else {
        result.op = share(operator_of(node));
      }
      result.outputs = define(node->outputs());
      block.nodes.push_back(std::move(result));
    }
  }

  Graph& graph_;
  std::vector<std::shared_ptr<jit::Graph>> sources_;  // Kept so that the addresses of their values stay unique.
  std::unordered_map<const jit::Value*, ValueId> ids_, forked_;
};

}  // namespace

Program import_script(const ObjectPtr& module) {
  const OwnModes modes;
  std::vector<Graph> graphs;
  for (jit::Function* function : module->type()->methods()) {
    if (function->name().starts_with("__")) {
      continue;
    }
    function->ensure_defined();
    const c10::FunctionSchema& schema = function->getSchema();
    Graph graph{{function->name(), "", {schema.arguments().begin() + 1, schema.arguments().end()}, schema.returns()}};
    Values inputs{graph.add({module->type(), module})};
    for (const c10::Argument& argument : graph.schema.arguments()) {
      inputs.push_back(graph.add({argument.type()}));
      graph.body.parameters.push_back(inputs.back());
    }
    Importer importer(graph);
    graph.body.results = function->name() == "forward"
                             ? Values{importer.inline_with_hooks(*function, *module->type(), inputs, graph.body)}
                             : importer.inline_graph(*jit::toGraphFunction(*function).graph(), inputs, graph.body);
    graphs.push_back(std::move(graph));
  }
  return {module, std::move(graphs), /*is_script=*/true};
}

}  // namespace stillrun
