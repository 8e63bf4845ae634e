#pragma once

// The passes that need no shapes. They run once, when a model is compiled.

#include <c10/util/FunctionRef.h>

#include <span>
#include <unordered_set>

#include "runtime/program/graph.h"

namespace stillrun {

struct Optimized {
  bool writes_state = false;                ///< Calls must not overlap.
  std::vector<std::vector<size_t>> edited;  ///< For each method, the arguments whose lists or dicts it may edit.
};

/// Runs an operator on a stack of constants, or declines.
using Evaluate = c10::function_ref<void(const ops::Operator&, ops::Stack&)>;

/// Runs all the passes below on the methods of one model. With `verifies`, it checks the graphs after each.
Optimized optimize(std::span<Graph> methods, Evaluate evaluate, bool verifies);

/// Uses the operand of an in-place operator where its result was used, and stops carrying what a loop never changes.
void forward_identities(Graph& graph);

/// Which values may be changed, or seen from outside, through any alias.
struct Escapes {
  std::vector<bool> written;
  std::vector<bool> escaping;  ///< Written, returned, or stored in an attribute.
};
Escapes find_escapes(const Graph& graph);

/// Which attributes of a model can change, through its methods or through what they return.
class State {
 public:
  /// Before `analyze`, only attributes that hold nothing writable, and submodules, are known to be constant.
  explicit State(std::span<const Graph> methods);
  void analyze(std::span<const Graph> methods, std::span<const Escapes> analyses);

  bool is_constant(const ObjectPtr& object, const std::string& attribute) const;
  bool is_written() const { return written_; }
  bool holds(const c10::Storage& storage) const { return escaping_.contains(storage.unsafeGetStorageImpl()); }

 private:
  std::unordered_set<std::string> assigned_;
  std::unordered_set<const void*> escaping_;  // Storages, containers and objects.
  bool opaque_calls_ = false;
  bool analyzed_ = false;
  bool written_ = false;
};

/// What `optimize` would find. It reads no element of a tensor.
State find_state(std::vector<Graph> methods, Evaluate evaluate);

/// Turns constant attributes and pure calls on constants into constants, and takes branches on constants. Without an
/// `escapes`, it leaves alone whatever gives a writable result.
void fold_constants(Graph& graph, const State& state, const Escapes* escapes, Evaluate evaluate);

/// Gives each call its own copy of any literal of the graph that escapes.
void copy_escaping_literals(Graph& graph, const Escapes& escapes, std::span<const ValueId> literals);

/// Removes the nodes whose results nothing reads, if they can neither write nor raise.
void remove_dead_code(Graph& graph);

/// Whether dropout or a norm runs in training mode.
bool behaves_as_in_training(const Graph& graph);

/// An operator that can never run, and that lies outside any branch or loop. Null if there is none.
const ops::Operator* unavoidable_refusal(const Graph& graph);

/// The constant argument of a call with that name, if it has one.
const c10::IValue* constant_argument(const Graph& graph, const Node& node, std::string_view name);

/// Replaces values by others, in passes that walk a graph in order.
class Substitution {
 public:
  void add(ValueId from, ValueId to) { replacements_[from] = to; }
  ValueId operator()(ValueId id) const;
  void apply(Values& values) const;

 private:
  std::unordered_map<ValueId, ValueId> replacements_;
};

}  // namespace stillrun
