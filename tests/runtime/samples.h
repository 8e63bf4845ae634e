#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace stillrun::testing {

/// A program with every kind of node and literal, as the printer writes it. For a row `x` it gives `x @ weight.T`,
/// doubled as often as it is told.
inline const std::string kProgramText = R"(attribute "weight" Tensor 0
attribute "notes" List[Tuple[str, Optional[float], complex, bool]] (("a \" \\", None, (1, -0), True))
method "forward" (%1 "x" Tensor, %2 "times" int) {
  %3 = constant NoneType None
  %4 = constant bool True
  %5 = constant float 2
  %6 = constant Device "cpu"
  %7 = get %0 "weight"
  %8 = call aten::linear.default (%1, %7, %3) at "model.py:7"
  %12 = loop (%2, %4, %8) (%9, %10) {
    %11 = call aten::mul.Scalar (%10, %5)
  } (%4, %11)
  %13 = call aten::Bool (%2)
  %14 = if %13 {
  } (%12) else {
  } (%8)
  %15 = list Tensor (%14)
} (%15)
)";

/// For that program, over a weight of 3 by 2 in panels, and 8 plain bytes.
inline const std::string kManifestText = R"(weight 24 ("float32" (0, 1, 3, 1, 1, 2, 2, 0, 0, 1))
weight 8 ()
tensor "Float" 0 0 (3, 2) (2, 1)
tensor "Short" 1 1 (2) (2)
program "main" text ("max_plans" = "4")
)";

}  // namespace stillrun::testing
