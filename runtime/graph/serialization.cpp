// Modules to and from TorchScript's archives.

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/error_report.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>

#include "runtime/graph/nesting.h"
#include "runtime/graph/torchscript.h"
#include "runtime/modes.h"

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

void read_extra_files(std::istream& archive, ExtraFiles& files) {
  caffe2::serialize::PyTorchStreamReader reader(&archive);
  for (auto& [file, text] : files) {
    if (reader.hasRecord("extra/" + file)) {
      const auto [data, size] = reader.getRecord("extra/" + file);
      text.assign(static_cast<const char*>(data.get()), size);
    }
  }
}

ObjectPtr load_module(std::istream& archive) {
  const OwnModes modes;
  try {
    return jit::load(archive, c10::Device(c10::kCPU))._ivalue();
  } catch (const jit::ErrorReport& error) {
    constexpr const char* kAdvice = ", which is not registered. Import or load the library that defines it first";
    const std::string report = error.what();
    const std::string_view op = word_after(report, "Unknown builtin op: ", ".\n");
    const std::string_view type = word_after(report, "Unknown type name '__torch__.torch.classes.", "'");
    TORCH_CHECK(op.empty(), "it calls the operator ", op, kAdvice);
    TORCH_CHECK(type.empty(), "it uses the class torch.classes.", type, kAdvice);
    TORCH_CHECK(false, "its code does not compile. ", report);
  }
}

void save_module(const ObjectPtr& module, Sink sink, const ExtraFiles& files) {
  SavableCheck().check(module);
  // TorchScript ends the process if a write fails while it closes the archive, so it is never told of a failure.
  std::exception_ptr failure;
  const auto write = [&](const void* data, size_t size) {
    try {
      if (!failure) {
        sink({static_cast<const char*>(data), size});
      }
    } catch (...) {
      failure = std::current_exception();
    }
    return size;
  };
  jit::ExportModule(jit::Module(module), write, files);
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace stillrun
