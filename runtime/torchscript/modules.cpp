// Makes modules of functions and of compiled models.

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "runtime/torchscript/torchscript.h"

namespace stillrun {
namespace {

namespace jit = torch::jit;

/// The graph takes `self` first, which the schema leaves out.
void add_method(const jit::Module& module, const std::shared_ptr<jit::Graph>& graph,
                const c10::FunctionSchema& schema) {
  std::vector<c10::Argument> arguments = schema.arguments();
  arguments.emplace(arguments.begin(), "self", module.type());
  jit::Function* method = module._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(module.type()->name().value(), schema.name()), graph);
  method->setSchema(schema.cloneWithArguments(std::move(arguments)));
  module.type()->addMethod(method);
}

jit::Module empty_module(const std::string& name) {
  jit::Module module(name);
  module.register_attribute("training", c10::BoolType::get(), false);
  return module;
}

}  // namespace

ObjectPtr module_holding(const c10::ivalue::Object& root, std::span<const size_t> slots) {
  jit::Module module = empty_module("Objects");
  for (const size_t slot : slots) {
    module.register_attribute(root.type()->getAttributeName(slot), root.type()->getAttribute(slot), root.getSlot(slot));
  }
  return module._ivalue();
}

ObjectPtr object_of(const jit::Module& module) {
  return module._ivalue();
}

ObjectPtr module_calling(jit::Function& function) {
  const jit::Module module = empty_module("Function");
  const std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(function).graph()->copy();
  graph->insertInput(0, "self")->setType(module.type());
  jit::Inline(*graph);  // The functions that it calls need not outlive this call.
  add_method(module, graph, function.getSchema().cloneWithName("forward", ""));
  return module._ivalue();
}

ObjectPtr module_forwarding_to(const c10::IValue& callee, std::span<const c10::FunctionSchema> schemas) {
  jit::Module module = empty_module("stillrun.Compiled");
  module.register_attribute("handle", callee.type(), callee);
  for (const c10::FunctionSchema& schema : schemas) {
    const auto graph = std::make_shared<jit::Graph>();
    jit::Value* handle = graph->insertGetAttr(graph->addInput("self")->setType(module.type()), "handle");
    for (const c10::Argument& argument : schema.arguments()) {
      graph->addInput(argument.name())->setType(c10::unshapedType(argument.type()));
    }
    jit::Value* arguments = graph->insertNode(graph->createTuple(graph->inputs().slice(1)))->output();
    jit::Value* name = graph->insertConstant(schema.name());
    jit::Node* call = graph->insertNode(graph->create(c10::prim::CallMethod, {handle, name, arguments}));
    call->s_(c10::attr::name, "call")->output()->setType(c10::AnyType::get());
    graph->registerOutput(graph->insertUncheckedCast(call->output(), c10::unshapedType(schema.returns()[0].type())));
    add_method(module, graph, schema);
  }
  return module._ivalue();
}

}  // namespace stillrun
