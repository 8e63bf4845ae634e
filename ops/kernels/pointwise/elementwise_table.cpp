#include <c10/util/Exception.h>

#include <algorithm>

#include "ops/kernels/pointwise/elementwise.h"
#include "ops/kernels/pointwise/elementwise_loops.h"

namespace stillrun::kernels {

std::span<const ElementwiseOp> elementwise_ops() {
  static const std::vector<ElementwiseOp> ops = [] {
    const auto& loops = loops_for<ElementwiseLoops>(Isa::Baseline);
    std::vector<ElementwiseOp> all;
    for (int i = 0; i < loops.op_count; ++i) {
      const OpEntry& entry = loops.ops[i];
      all.push_back({entry.name, entry.arity, entry.typing, entry.along_rows, i});
    }
    return all;
  }();
  return ops;
}

const ElementwiseOp& elementwise_op(std::string_view name) {
  const std::span<const ElementwiseOp> ops = elementwise_ops();
  const auto found = std::ranges::find(ops, name, &ElementwiseOp::name);
  TORCH_CHECK(found != ops.end(), "stillrun: there is no elementwise operator named '", name, "'.");
  return *found;
}

}  // namespace stillrun::kernels
