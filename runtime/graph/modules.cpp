// Where modules come from: memory, archives and functions.

#include <c10/util/error.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/error_report.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/serialization/import.h>

#include <fstream>

#include "runtime/exec/modes.h"
#include "runtime/graph/deep_copy.h"
#include "runtime/graph/torchscript.h"

namespace stillrun {

ObjectPtr copy_module(const torch::jit::Module& module) {
  const InferenceModes modes;
  return DeepCopy()(module._ivalue()).toObject();
}

ObjectPtr load_module(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "stillrun: cannot open '", path.string(), "': ", c10::utils::str_error(errno));
  TORCH_CHECK(!std::filesystem::is_directory(path), "stillrun: cannot open '", path.string(), "': it is a directory");
  const auto refuse = [&](const std::string& cause) {
    return c10::Error(c10::str("stillrun: cannot load '", path.string(),
                               "': it is truncated, or not an archive that torch.jit.save wrote. ", cause));
  };
  try {
    const InferenceModes modes;
    return torch::jit::load(file, c10::Device(c10::kCPU))._ivalue();
  } catch (const torch::jit::ErrorReport& error) {
    TORCH_CHECK(false, "stillrun: cannot load '", path.string(), "': its code does not compile. ", error.what());
  } catch (const c10::Error& error) {
    throw refuse(error.msg());
  } catch (const std::exception& error) {
    throw refuse(error.what());
  }
}

ObjectPtr module_calling(torch::jit::Function& function) {
  const torch::jit::Module module("Function");
  const std::shared_ptr<torch::jit::Graph> graph = torch::jit::toGraphFunction(function).graph()->copy();
  graph->insertInput(0, "self")->setType(module.type());
  std::vector<c10::Argument> arguments = function.getSchema().arguments();
  arguments.emplace(arguments.begin(), "self", module.type());

  torch::jit::Function* forward = module._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(module.type()->name().value(), "forward"), graph);
  forward->setSchema(function.getSchema().cloneWithArguments(std::move(arguments)));
  torch::jit::Inline(*graph);  // The functions that it calls need not outlive this call.
  module.type()->addMethod(forward);
  return module._ivalue();
}

}  // namespace stillrun
