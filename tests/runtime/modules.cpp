#include "tests/runtime/modules.h"

#include <ATen/ops/randn.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

namespace stillrun::testing {
namespace {

torch::jit::Module module_of(const Script& script) {
  torch::jit::Module module("Script");
  for (const auto& [name, tensor] : script.buffers) {
    module.register_buffer(name, tensor);
  }
  module.define(script.source);
  return module;
}

}  // namespace

Model Script::compile(const Options& options) const {
  return Model(module_of(*this), options);
}

void Script::save(const std::filesystem::path& path) const {
  module_of(*this).save(path.string());
}

at::Tensor Script::interpret(const std::vector<c10::IValue>& arguments) const {
  const torch::jit::GraphOptimizerEnabledGuard as_written(false);
  return module_of(*this).forward(arguments).toTensor();
}

Script mlp() {
  return {R"(
def forward(self, x):
    x = torch.linear(x, self.w1, self.b1).relu()
    x = torch.linear(x, self.w2).relu()
    return torch.linear(x, self.w3)
)",
          {{"w1", noise({37, 19})}, {"b1", noise({37})}, {"w2", noise({23, 37})}, {"w3", noise({5, 23})}}};
}

at::Tensor noise(c10::IntArrayRef sizes) {
  return at::randn(sizes);
}

bool close(const c10::IValue& got, const at::Tensor& want) {
  return got.toTensor().sizes() == want.sizes() &&
         got.toTensor().allclose(want, 1e-3, 1e-4 * want.abs().max().item().toDouble());
}

}  // namespace stillrun::testing
