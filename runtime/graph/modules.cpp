// Where modules come from and go to: memory, archives, functions and source text.

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/error_report.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>

#include "runtime/graph/deep_copy.h"
#include "runtime/graph/torchscript.h"
#include "runtime/modes.h"

namespace stillrun {
namespace {

namespace jit = torch::jit;

/// Runs `read`, and puts any error in terms of the file.
template <class Read>
auto reading(const std::string& name, const Read& read) {
  const auto refuse = [&](const std::string& cause) {
    return c10::Error(c10::str("stillrun: cannot load ", name,
                               ": it is truncated, or not an archive that stillrun or torch.jit.save wrote. ", cause));
  };
  try {
    return read();
  } catch (const jit::ErrorReport& error) {
    TORCH_CHECK(false, "stillrun: cannot load ", name, ": its code does not compile. ", error.what());
  } catch (const c10::Error& error) {
    throw refuse(error.msg());
  } catch (const std::exception& error) {
    throw refuse(error.what());
  }
}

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

struct OperatorNamespaces : jit::Resolver {
  std::shared_ptr<jit::SugaredValue> resolveValue(const std::string& name, jit::GraphFunction& /*caller*/,
                                                  const jit::SourceRange& /*place*/) override {
    return name.starts_with('_') ? std::make_shared<jit::BuiltinModule>(name.substr(1)) : nullptr;
  }
};

}  // namespace

ObjectPtr copy_module(const jit::Module& module) {
  const InferenceModes modes;
  return DeepCopy()(module._ivalue()).toObject();
}

void read_extra_files(std::istream& archive, const std::string& name, ExtraFiles& files) {
  reading(name, [&] {
    caffe2::serialize::PyTorchStreamReader reader(&archive);
    for (auto& [file, text] : files) {
      if (reader.hasRecord("extra/" + file)) {
        const auto [data, size] = reader.getRecord("extra/" + file);
        text.assign(static_cast<const char*>(data.get()), size);
      }
    }
  });
}

ObjectPtr load_module(std::istream& archive, const std::string& name) {
  const InferenceModes modes;
  return reading(name, [&] { return jit::load(archive, c10::Device(c10::kCPU))._ivalue(); });
}

void save_module(const ObjectPtr& module, std::ostream& archive, const ExtraFiles& files) {
  // TorchScript ends the process if a write fails while it closes the archive, so it is never told of a failure.
  jit::ExportModule(
      jit::Module(module),
      [&](const void* data, size_t size) {
        archive.write(static_cast<const char*>(data), static_cast<std::streamsize>(size));
        return size;
      },
      files);
}

ObjectPtr module_calling(jit::Function& function) {
  const jit::Module module = empty_module("Function");
  const std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(function).graph()->copy();
  graph->insertInput(0, "self")->setType(module.type());
  jit::Inline(*graph);  // The functions that it calls need not outlive this call.
  add_method(module, graph, function.getSchema().cloneWithName("forward", ""));
  return module._ivalue();
}

ObjectPtr define_module(const std::string& source, const std::map<std::string, c10::IValue>& attributes) {
  jit::Module module = empty_module("Program");
  for (const auto& [name, value] : attributes) {
    module.register_attribute(name, c10::unshapedType(value.type()), value);
  }
  module.define(source, std::make_shared<OperatorNamespaces>());
  return copy_module(module);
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
