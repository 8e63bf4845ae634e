// Translates TorchScript's graphs to ours, and gives each call its fallback.

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/passes/autocast.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/jit_exception.h>

#include "runtime/graph/deep_copy.h"
#include "runtime/graph/origin.h"
#include "runtime/graph/torchscript.h"

namespace stillrun {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;
using ops::Stack;
using Run = std::function<void(Stack&)>;

/// Makes a tuple of the whole stack. The type is null unless the tuple has a name.
Run pack_tuple(const c10::TypePtr& named) {
  return [named](Stack& stack) {
    c10::IValue tuple = named ? c10::ivalue::Tuple::createNamed(stack, named) : c10::ivalue::Tuple::create(stack);
    stack.assign(1, tuple);
  };
}

Run unpack(size_t count) {
  return [count](Stack& stack) {
    const c10::IValue whole = std::move(stack[0]);
    const c10::ArrayRef<c10::IValue> items =
        whole.isTuple() ? whole.toTupleRef().elements().asArrayRef() : whole.toListRef();
    TORCH_CHECK_VALUE(items.size() == count, "expected ", count, " values to unpack, but got ", items.size());
    stack.assign(items.begin(), items.end());
  };
}

/// What builds or takes apart a container, for which TorchScript has no operator. Null for any other node.
Run structural(jit::Node* node) {
  switch (node->kind()) {
    case prim::ListConstruct:
      return [element = node->output()->type()->containedType(0)](Stack& stack) {
        const c10::impl::GenericList list(element);
        list.reserve(stack.size());
        std::ranges::for_each(stack, [&](c10::IValue& item) { list.push_back(std::move(item)); });
        stack.assign(1, list);
      };
    case prim::DictConstruct:
      return [type = node->output()->type()](Stack& stack) {
        const c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
        for (size_t i = 0; i < stack.size(); i += 2) {
          dict.insert_or_assign(stack[i], stack[i + 1]);
        }
        stack.assign(1, dict);
      };
    case prim::TupleConstruct:
      return pack_tuple(node->output()->type()->expectRef<c10::TupleType>().name() ? node->output()->type() : nullptr);
    case prim::ListUnpack:
    case prim::TupleUnpack:
      return unpack(node->outputs().size());
    default:
      return nullptr;
  }
}

/// Has TorchScript's interpreter run a graph of this one node.
Run interpreted(jit::Node* node) {
  const auto graph = std::make_shared<jit::Graph>();
  jit::Node* copy = graph->createClone(node, [&](jit::Value* input) { return graph->addInput()->copyMetadata(input); });
  for (jit::Value* output : graph->appendNode(copy)->outputs()) {
    graph->registerOutput(output);
  }
  return [code = jit::Code(graph, node->kind().toUnqualString())](Stack& stack) {
    jit::InterpreterState(code).run(stack);
  };
}

/// The stack holds the message and the Python class, which a failed `assert` puts in its message instead.
void raise_exception(const Stack& stack) {
  constexpr std::string_view kAssertion = "AssertionError: ";
  const std::string& message = stack[0].toStringRef();
  if (stack.size() > 1 && stack[1].isString()) {
    throw jit::JITException(stack[1].toStringRef() + ": " + message, stack[1].toStringRef(), message);
  }
  throw message.starts_with(kAssertion)
      ? jit::JITException(message, "builtins.AssertionError", message.substr(kAssertion.size()))
      : jit::JITException(message);
}

bool divides_integers(jit::Node* node) {
  const c10::Symbol kind = node->kind();
  return (kind == c10::aten::remainder || kind == c10::aten::floordiv || kind == c10::aten::fmod) &&
         node->inputs().size() == 2 && node->output()->type()->isSubtypeOf(*c10::NumberType::get());
}

/// TorchScript leaves some of these divisions to the processor, which would kill the process.
void check_divisor(const Stack& stack) {
  if (!stack[0].isInt() || !stack[1].isInt()) {
    return;
  }
  if (stack[1].toInt() == 0) {
    throw jit::JITException("ZeroDivisionError: integer division or modulo by zero", "builtins.ZeroDivisionError",
                            "integer division or modulo by zero");
  }
  TORCH_CHECK(stack[1].toInt() != -1 || stack[0].toInt() != std::numeric_limits<int64_t>::min(),
              "stillrun: an integer division overflows 64 bits");
}

Run registered(jit::Node* node) {
  if (node->kind() == prim::RaiseException) {
    return raise_exception;
  }
  jit::Operation operation = node->getOperation();
  if (divides_integers(node)) {
    return [operation](Stack& stack) mutable {
      check_divisor(stack);
      operation(stack);
    };
  }
  if (!node->schema().is_vararg()) {
    return [operation](Stack& stack) mutable { operation(stack); };
  }
  return [operation, count = static_cast<int64_t>(node->inputs().size())](Stack& stack) mutable {
    stack.emplace_back(count);
    operation(stack);
  };
}

/// Reads what a registered operator may do from its schema.
void describe(jit::Node* node, ops::Operator& op) {
  const jit::Operator& source = node->getOperator();
  const c10::FunctionSchema& schema = source.schema();
  const std::string_view name = node->kind().toUnqualString();
  const bool builtin = node->kind().is_aten() || node->kind().is_prim();
  const bool unknown = source.aliasAnalysisKind() == c10::AliasAnalysisKind::CONSERVATIVE;
  op.schema = &schema;
  for (size_t i = 0; i < op.access.size(); ++i) {
    const c10::AliasInfo* alias = i < schema.arguments().size() ? schema.arguments()[i].alias_info() : nullptr;
    op.access[i].written = alias ? alias->isWrite() : unknown && !builtin;
    op.access[i].aliased = alias || !builtin || !source.isC10Op();
  }
  op.pure = builtin && !unknown && !schema.is_mutable() && !node->hasSideEffects() && !node->isNondeterministic() &&
            !name.starts_with("is_autocast") && !name.starts_with("get_") && name != "is_grad_enabled" &&
            std::ranges::none_of(op.access, &ops::Operator::Access::written) &&
            !schema.argumentIndexWithName("running_mean");
}

std::shared_ptr<const ops::Operator> operator_of(jit::Node* node) {
  auto op = std::make_shared<ops::Operator>();
  op->name = node->kind();
  op->origin = [range = node->sourceRange(), callers = node->callstack().value_or(jit::InlinedCallStackPtr())] {
    return find_origin(range, callers);
  };
  op->access.assign(node->inputs().size(), {.aliased = true});
  op->run = structural(node);
  if (op->run) {
    op->pure = true;
  } else if (const jit::Operator* source = node->maybeOperator();
             source && node->kind() != prim::PythonOp && node->kind() != c10::aten::warn &&
             node->kind() != c10::aten::wait && node->blocks().empty()) {
    op->run = registered(node);
    describe(node, *op);
  } else {
    op->run = interpreted(node);
    op->pure = node->kind() == prim::isinstance || node->kind() == prim::TupleSlice;
    const bool reads_only = op->pure || node->kind() == c10::aten::warn || node->kind() == c10::aten::wait;
    op->access.assign(node->inputs().size(), {.written = !reads_only, .aliased = true});
  }
  ops::attach_rule(*op);
  return op;
}

std::shared_ptr<const ops::Operator> own_operator(const char* name, size_t inputs, ops::Operator::Access access,
                                                  Run run) {
  ops::Operator op{.name = c10::Symbol::fromQualString(name), .run = std::move(run)};
  op.access.assign(inputs, access);
  return std::make_shared<const ops::Operator>(std::move(op));
}

bool enters_autocast(jit::Block* block) {
  return std::any_of(block->nodes().begin(), block->nodes().end(), [](jit::Node* node) {
    return (node->kind() == prim::Enter && node->input()->type()->str().ends_with(".autocast")) ||
           std::ranges::any_of(node->blocks(), enters_autocast);
  });
}

/// `with` calls two methods of its object.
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
    it.destroyCurrent();
  }
}

class Importer {
 public:
  Importer(Graph& graph, DeepCopy& copy) : graph_(graph), copy_(copy) {}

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
      block.nodes.push_back(
          {.inputs = {inputs.begin() + 1, inputs.end()},
           .outputs = {packed},
           .op = own_operator("prim::TupleConstruct", count, {.aliased = true}, pack_tuple(nullptr))});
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
        block.nodes.push_back(
            {.inputs = {*result},
             .outputs = {inputs.begin() + 1, inputs.end()},
             .op = own_operator("prim::TupleUnpack", 1, {.aliased = true}, unpack(inputs.size() - 1))});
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
    const auto complete = [type = graph_.values[result].type](Stack& stack) {
      const auto future = c10::make_intrusive<c10::ivalue::Future>(type);
      future->markCompleted(std::move(stack.back()));
      stack.back() = future;
    };
    block.nodes.push_back({.inputs = {result},
                           .outputs = define(node->outputs()),
                           .op = own_operator("prim::fork", 1, {.aliased = true}, complete)});
  }

  void translate(jit::Node* node, Block& block) {
    const c10::Symbol kind = node->kind();
    if (kind == prim::Constant || kind == prim::Uninitialized) {
      const c10::IValue value = jit::toIValue(node->output()).value_or(c10::IValue());
      ids_[node->output()] = graph_.add({node->output()->type(), copy_(value)});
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
        result.op = operator_of(node);
      }
      result.outputs = define(node->outputs());
      block.nodes.push_back(std::move(result));
    }
  }

  Graph& graph_;
  DeepCopy& copy_;
  std::vector<std::shared_ptr<jit::Graph>> sources_;  // Kept so that the addresses of their values stay unique.
  std::unordered_map<const jit::Value*, ValueId> ids_, forked_;
};

}  // namespace

std::vector<Graph> import_methods(const ObjectPtr& module) {
  std::vector<Graph> graphs;
  DeepCopy copy;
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
    Importer importer(graph, copy);
    graph.body.results = function->name() == "forward"
                             ? Values{importer.inline_with_hooks(*function, *module->type(), inputs, graph.body)}
                             : importer.inline_graph(*jit::toGraphFunction(*function).graph(), inputs, graph.body);
    graphs.push_back(std::move(graph));
  }
  return graphs;
}

std::shared_ptr<const ops::Operator> copy_operator() {
  return own_operator("prim::copy", 1, {}, [](Stack& stack) { stack.back() = DeepCopy()(stack.back()); });
}

}  // namespace stillrun
