#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <map>

#include "ops/kernels/panels.h"

namespace stillrun::ops {

struct Call;
using Stack = std::vector<c10::IValue>;

/// Emits the steps of one call and sets its results. It may decline by `require`, and so leave the call to the
/// fallback, which also raises any error in eager's words. So a rule checks all that eager checks.
using Rule = std::function<void(Call&)>;

/// Tells, before any shape is known, in which panels a rule would want a constant that it gets as input `input`, or as
/// an item of that. Of the `arguments`, those that are not constants are None.
using FindPanels = std::optional<kernels::PanelLayout> (*)(const c10::FunctionSchema& schema, const Stack& arguments,
                                                           size_t input, const at::Tensor& constant);

/// An operator as one node of a graph calls it.
struct Operator {
  /// What a call may do to an input.
  struct Access {
    bool written = false;
    bool aliased = false;  ///< A result, or a written input, may share or hold its memory.
  };

  c10::Symbol name;
  std::shared_ptr<const c10::FunctionSchema> schema;  ///< Null for the structure of the language, such as a list.
  std::function<void(Stack&)> run;      ///< The fallback: replaces the inputs on the stack by the results.
  std::function<std::string()> origin;  ///< Finds its "file:line" in the model's code. It may be null.
  c10::SmallVector<Access, 8> access;
  bool is_dispatched = false;     ///< It is the dispatcher's overload of that schema.
  bool pure = false;              ///< It writes nothing, and equal inputs give equal results.
  const char* refusal = nullptr;  ///< Why it can never run here, if so. `run` then raises.

  Rule rule;
  bool reads_no_data = false;  ///< `run` looks at no element of a tensor, so it works on hollow ones too.
  bool takes_numbers = false;  ///< The rule takes a second argument that is a number known only at run time.
  bool packs = false;          ///< The rule looks at no element of an argument with two axes or more, and may pack it.
  FindPanels find_panels = nullptr;
  bool has_static_shapes = false;  ///< Its results' shapes follow from its inputs', so ATen can run it within a plan.

  /// The refusal, with the operator's name and place.
  std::string explain_refusal() const {
    const std::string place = origin ? origin() : "";
    return c10::str(name.toQualString(), place.empty() ? "" : " at ", place, " ", refusal);
  }

  /// Whether it changes the list or dict that is its first input, and none of the tensors in that.
  bool edits_container() const { return reads_no_data && !access.empty() && access[0].written; }
};

/// Finds the rule of an operator whose name and schema are set, and corrects `access` where the schema is silent.
void attach_rule(Operator& op);

/// The best that an operator's rule can do. A call that the rule declines goes to the fallback, as all others do.
enum class Tier : uint8_t {
  Planning,  ///< Decided while planning, and free at run time.
  Kernel,    ///< One of our kernels.
  Aten,      ///< ATen, into the arena.
};

/// The operators that have a rule, by qualified name.
std::map<std::string, Tier> operator_tiers();

}  // namespace stillrun::ops
