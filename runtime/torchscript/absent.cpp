// Stands for the adapter in a build with STILLRUN_TORCHSCRIPT=OFF.

#include "runtime/program/operators.h"
#include "runtime/torchscript/torchscript.h"

namespace stillrun {
namespace {

[[noreturn]] void refuse() {
  TORCH_CHECK_NOT_IMPLEMENTED(false,
                              "this build of stillrun has no TorchScript, so it reads and writes only exported models "
                              "in format 2. Compile the model with example inputs");
}

}  // namespace

Program import_script(const ObjectPtr& /*module*/) {
  refuse();
}

ObjectPtr module_holding(const c10::ivalue::Object& /*root*/, std::span<const size_t> /*slots*/) {
  refuse();
}

ObjectPtr object_of(const torch::jit::Module& /*module*/) {
  refuse();
}

ObjectPtr load_module(const std::shared_ptr<caffe2::serialize::ReadAdapterInterface>& /*archive*/) {
  refuse();
}

void save_module(const ObjectPtr& /*module*/, const std::function<size_t(const void*, size_t)>& /*write*/,
                 const ExtraFiles& /*files*/) {
  refuse();
}

void raise_in_python(const std::string& python_class, const std::string& message) {
  throw std::runtime_error(python_class + ": " + message);
}

}  // namespace stillrun
