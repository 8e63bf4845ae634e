#include "peers.h"

#include <torch/csrc/jit/runtime/static/impl.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>

Call interpreter(const std::filesystem::path& archive) {
  const torch::jit::Module module = torch::jit::freeze(torch::jit::load(archive.string()));
  return [module, forward = module.get_method("forward")](const Arguments& arguments) { return forward(arguments); };
}

Call static_runtime(const std::filesystem::path& archive) {
  const auto module = std::make_shared<torch::jit::StaticModule>(torch::jit::load(archive.string()));
  return [module](const Arguments& arguments) { return (*module)(arguments); };
}

c10::IValue load_value(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
}
