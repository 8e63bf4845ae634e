#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <filesystem>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/options.h"
#include "runtime/report.h"

namespace torch::jit {
struct Module;
}

namespace stillrun {

class Engine;

/// A TorchScript model, ready to run. Copies share weights, state and plans, and any thread may call any of them.
class Model {
 public:
  using Arguments = std::vector<c10::IValue>;
  using Keywords = std::unordered_map<std::string, c10::IValue>;

  /// Takes its own copy of the module's weights and state.
  explicit Model(const torch::jit::Module& module, const Options& options = {});

  /// Opens an archive that `torch.jit.save` wrote. Such a file is code: load only what you trust.
  static Model load(const std::filesystem::path& path, const Options& options = {});

  /// Calls `forward`.
  c10::IValue run(Arguments arguments, const Keywords& keywords = {}) const;

  /// Calls any exported method.
  c10::IValue call(std::string_view method, Arguments arguments, const Keywords& keywords = {}) const;

  /// Runs `forward` on copies of the arguments and the state, and tells what ran.
  Report explain(Arguments arguments, const Keywords& keywords = {}) const;

 private:
  explicit Model(std::shared_ptr<const Engine> engine) : engine_(std::move(engine)) {}

  std::shared_ptr<const Engine> engine_;
};

}  // namespace stillrun
