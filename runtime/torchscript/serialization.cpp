// Modules to and from TorchScript's archives.

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/error_report.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>

#include "runtime/program/nesting.h"
#include "runtime/support/modes.h"
#include "runtime/torchscript/torchscript.h"

namespace stillrun {
namespace {

namespace jit = torch::jit;

/// TorchScript would crash on some of these, and write others to an archive that never opens.
class SavableCheck {
 public:
  void check(const c10::IValue& value) {
    if (value.isTensor()) {
      const at::Tensor& tensor = value.toTensor();
      TORCH_CHECK(!tensor.key_set().has(c10::DispatchKey::Python),
                  "stillrun: cannot save the model: a weight is a tensor subclass, which has no data of its own. "
                  "Compile the plain module with example inputs, which takes such weights apart");
      TORCH_CHECK(!tensor.is_mkldnn(),
                  "stillrun: cannot save the model: a weight is in oneDNN's layout, as optimize_for_inference leaves "
                  "it. Compile the model as it was before that, which is faster too");
    } else if (value.isObject() && seen_.insert(value.internalToPointer()).second) {
      std::ranges::for_each(value.toObjectRef().slots(), [&](const c10::IValue& slot) { check(slot); });
      for (jit::Function* method : value.toObjectRef().type()->methods()) {
        if (method->isGraphFunction() && seen_.insert(method).second) {
          check(jit::toGraphFunction(*method).graph()->block());
        }
      }
    }
    for_each_child(value, [&](const c10::IValue& child) { check(child); });
  }

 private:
  void check(jit::Block* block) {
    for (jit::Node* node : block->nodes()) {
      std::ranges::for_each(node->blocks(), [&](jit::Block* inner) { check(inner); });
      if (node->hasAttribute(c10::attr::value) && node->kindOf(c10::attr::value) == jit::AttributeKind::t) {
        check(node->t(c10::attr::value));
      } else if (node->hasAttribute(c10::attr::value) && node->kindOf(c10::attr::value) == jit::AttributeKind::ival) {
        check(node->ival(c10::attr::value));
      }
    }
  }

  std::unordered_set<const void*> seen_;
};

/// What follows `lead` in `text`, up to any of `ends`. Empty if there is no `lead`.
std::string_view word_after(std::string_view text, std::string_view lead, const char* ends) {
  const size_t start = text.find(lead);
  text = start == std::string_view::npos ? "" : text.substr(start + lead.size());
  return text.substr(0, text.find_first_of(ends));
}

}  // namespace

ObjectPtr load_module(const std::shared_ptr<caffe2::serialize::ReadAdapterInterface>& archive) {
  const OwnModes modes;
  try {
    return jit::load(archive, c10::Device(c10::kCPU))._ivalue();
  } catch (const jit::ErrorReport& error) {
    constexpr const char* kAdvice = ", which is not registered. Import or load the library that defines it first";
    const std::string report = error.what();
    const std::string_view op = word_after(report, "Unknown builtin op: ", ".\n");
    const std::string_view type = word_after(report, "Unknown type name '__torch__.torch.classes.", "'");
    TORCH_CHECK_NOT_IMPLEMENTED(op.empty(), "it calls the operator ", op, kAdvice);
    TORCH_CHECK_NOT_IMPLEMENTED(type.empty(), "it uses the class torch.classes.", type, kAdvice);
    TORCH_CHECK_NOT_IMPLEMENTED(false, "its code does not compile. ", report);
  }
}

void save_module(const ObjectPtr& module, const std::function<size_t(const void*, size_t)>& write,
                 const ExtraFiles& files) {
  SavableCheck().check(module);
  jit::ExportModule(jit::Module(module), write, files);
}

}  // namespace stillrun
