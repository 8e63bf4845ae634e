#pragma once

// A program as text, which is also how format 2 stores it:
//
//     attribute "bias" Tensor 0
//     method "forward" (%1 "x" Tensor) {
//       %2 = constant int 1
//       %3 = get %0 "bias"
//       %4 = call aten::add.Tensor (%1, %3, %2) at "model.py:7"
//     } (%4)
//
// %0 is the model. A block ends with its results. The other nodes are `list TYPE (items)`,
// `if %condition BLOCK else BLOCK` and `loop (inputs) (parameters) BLOCK`.

#include <ATen/core/Tensor.h>

#include "runtime/program/program.h"

namespace stillrun {

/// The attributes, such as sparse tensors and custom objects, that stand in the text as `object "name"`.
std::vector<size_t> slots_without_text(const Program& program);

/// A tensor stands as its place in `tensors`, to which it is appended. The text of a script is only for people.
std::string to_text(const Program& program, std::vector<at::Tensor>& tensors);
std::string to_text(const Graph& graph);

/// Throws for any text that is no valid program. `objects` has the attributes that have no text.
Program parse_program(std::string_view text, c10::ArrayRef<at::Tensor> tensors, const ObjectPtr& objects = {});

/// As Python's annotations spell it: "Dict[str, List[Tensor]]".
c10::TypePtr parse_type(std::string_view text);

}  // namespace stillrun
