#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "runtime/engine/state_lock.h"
#include "runtime/exec/interrupts.h"
#include "runtime/program/program.h"
#include "stillrun/options.h"
#include "stillrun/report.h"
#include "stillrun/stats.h"

namespace stillrun {

struct QuantSpec;
class Executor;
class WeightStore;

struct Method {
  c10::FunctionSchema schema;  ///< Without `self`.
  std::shared_ptr<Executor> executor;
  std::vector<size_t> edited;  ///< The arguments whose lists or dicts a call may edit.
};

/// What stands behind a model: its program, with weights and state, and an executor for each method.
class Engine {
 public:
  /// It copies what it needs of `source`, or shares it with another engine.
  Engine(const Program& source, const Options& options, std::span<const QuantSpec> specs);
  Engine(const Program& source, const Options& options);

  /// The reference for an engine of that program: it runs each operator on ATen, and packs and rounds nothing. It reads
  /// the weights of `source` where they lie, so those must not change.
  static std::shared_ptr<Engine> on_aten(const Program& source, const Options& options);

  const Options& options() const { return options_; }
  const WeightStore& weights() const { return *weights_; }
  bool writes_state() const { return writes_state_; }
  std::vector<std::string> method_names() const;

  /// That which was asked for, or else the narrowest format of a weight.
  const char* precision() const;
  const char* narrowest_format() const;

  /// A copy of the program's attribute of that name, if it has one that holds no tensor and no object.
  std::optional<c10::IValue> plain_attribute(const std::string& name) const;

  /// Null if there is none of that name.
  const Method* find_method(std::string_view name) const;

  /// Throws if there is none of that name.
  const Method& method(std::string_view name) const;

  /// The arguments have the types of the method's schema, and are moved from.
  c10::IValue run(const Method& method, std::span<c10::IValue> arguments, Interrupts interrupts = Interrupts()) const;

  /// Runs on copies of the arguments and the state, and with random numbers of its own. If `timed`, it runs many times.
  Report report(const Method& method, std::span<const c10::IValue> arguments, bool timed,
                Interrupts interrupts = Interrupts()) const;

  /// Shows `visit` the program as it came, between two calls that write its state. The store gives its weights' bytes.
  void with_program(c10::function_ref<void(const Program&, const WeightStore&)> visit) const;

  /// An engine with the same weights, and a copy of the current state.
  std::shared_ptr<Engine> clone() const;

  Stats stats() const;
  void trim() const;

 private:
  enum class Runs : uint8_t { Plans, Aten };

  /// It neither rounds nor warns. It shares the weights that `lender` has, and not just those that are on offer.
  Engine(const Program& source, const Options& options, Runs runs, const WeightStore* lender = nullptr);

  Options options_;
  Runs runs_;
  std::shared_ptr<WeightStore> weights_;
  Program program_;
  std::vector<Method> methods_;
  bool trains_ = false;
  bool writes_state_ = false;
  mutable StateLock state_lock_;  // Calls take it only if some method writes state.
};

}  // namespace stillrun
