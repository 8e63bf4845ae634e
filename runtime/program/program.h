#pragma once

#include "runtime/program/graph.h"
#include "stillrun/options.h"

namespace stillrun {

/// A model as plain data, whichever way it came in.
struct Program {
  ObjectPtr root;  ///< The methods' `self`. Its attributes are the weights and the state.
  std::vector<Graph> methods;
  bool is_script = false;  ///< The root is a TorchScript module, and the methods were imported from that.
  Precision precision = Precision::Float32;  ///< To which its weights have been rounded.
  bool has_own_rounding = false;             ///< That precision alone would round them in another way.
};

/// Throws unless each value is defined once and used only where it is in scope, and each node has its kind's form.
/// `after` names the pass to blame.
void verify(const Graph& graph, std::string_view after);

}  // namespace stillrun
