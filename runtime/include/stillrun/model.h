#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "stillrun/errors.h"
#include "stillrun/files.h"
#include "stillrun/leaves.h"
#include "stillrun/options.h"
#include "stillrun/report.h"
#include "stillrun/stats.h"

namespace torch::jit {
struct Module;
}

namespace stillrun {

class Engine;

/// A model, ready to run. Copies share weights, state and plans, and any thread may call any of them.
/// Errors are exceptions that derive from `std::exception`, and leave the model usable.
class Model {
 public:
  using Arguments = std::vector<c10::IValue>;
  using Keywords = std::unordered_map<std::string, c10::IValue>;

  /// Takes its own copy of the module's weights and state.
  explicit Model(const torch::jit::Module& module, const Options& options = {});

  /// Opens a file that `save` or `torch.jit.save` wrote. Such a file is code: load only what you trust.
  /// `options` replace all those in the file, and `std::nullopt` keeps them.
  static Model load(const std::filesystem::path& path);
  static Model load(const std::filesystem::path& path, const Options& options, const LoadOptions& how = {});
  static Model load(const std::filesystem::path& path, std::nullopt_t, const LoadOptions& how);

  /// Writes the model, its current state and its options. `path` has the old contents or the new, never a part.
  void save(const std::filesystem::path& path, const SaveOptions& how = {}) const;

  /// Calls `forward`.
  c10::IValue run(Arguments arguments, const Keywords& keywords = {}) const;

  /// Calls any exported method.
  c10::IValue call(std::string_view method, Arguments arguments, const Keywords& keywords = {}) const;

  /// The names, types and defaults of a method's arguments, and the type of its result.
  const c10::FunctionSchema& schema(std::string_view method = "forward") const;

  /// What an export recorded of the arguments and the result of `forward`. Both lists are empty for a script.
  Leaves leaves() const;

  /// Runs `forward` on copies of the arguments and the state, and tells what ran.
  Report explain(Arguments arguments, const Keywords& keywords = {}) const;

  /// The same with the time of each step, from a quarter of a second of calls.
  Report profile(Arguments arguments, const Keywords& keywords = {}) const;

  Stats stats() const;

  /// Gives the memory of plans and idle frames back to the system. Calls may be running.
  void trim() const;

 private:
  explicit Model(std::shared_ptr<const Engine> engine) : engine_(std::move(engine)) {}

  std::shared_ptr<const Engine> engine_;
};

}  // namespace stillrun
