#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "runtime/exec/interrupts.h"
#include "runtime/graph/graph.h"
#include "runtime/turns.h"
#include "stillrun/options.h"
#include "stillrun/report.h"
#include "stillrun/stats.h"

namespace stillrun {

class Executor;
class Weights;

struct Method {
  c10::FunctionSchema schema;  ///< Without `self`.
  std::shared_ptr<Executor> executor;
  std::vector<size_t> edited;  ///< The arguments whose lists or dicts a call may edit.
};

/// What stands behind a model: its module, with weights and state, and an executor for each method.
class Engine {
 public:
  /// Nothing else may hold `module` or its tensors.
  Engine(ObjectPtr module, const Options& options);

  const Options& options() const { return options_; }
  std::vector<std::string> method_names() const;

  /// A copy of the module's attribute of that name, if it has one that holds no tensor and no object.
  std::optional<c10::IValue> plain_attribute(const std::string& name) const;

  /// Null if there is none of that name.
  const Method* find_method(std::string_view name) const;

  /// Throws if there is none of that name.
  const Method& method(std::string_view name) const;

  /// The arguments have the types of the method's schema, and are moved from.
  c10::IValue run(const Method& method, std::span<c10::IValue> arguments, Interrupts interrupts = Interrupts()) const;

  /// Runs on copies of the arguments and the state, and with random numbers of its own. If `timed`, it runs many times.
  Report rehearse(const Method& method, std::span<const c10::IValue> arguments, bool timed,
                  Interrupts interrupts = Interrupts()) const;

  /// Shows `visit` the module with all its weights, between two calls that write its state.
  void with_module(c10::function_ref<void(const ObjectPtr&)> visit) const;

  /// An engine that shares nothing with this one, and starts from its current state.
  std::shared_ptr<Engine> clone() const;

  Stats stats() const;
  void trim() const;

 private:
  struct Quiet {};
  Engine(ObjectPtr module, const Options& options, Quiet);

  ObjectPtr module_;
  Options options_;
  std::shared_ptr<Weights> weights_;
  std::vector<Method> methods_;
  bool trains_ = false;
  bool writes_state_ = false;
  mutable Turns turns_;  // Calls take them only if some method writes state.
};

}  // namespace stillrun
