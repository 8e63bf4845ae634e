#pragma once

#include "ops/kernels/pointwise/elementwise.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// How an elementwise kernel reads that dtype, if it can.
std::optional<kernels::Element> element_of(c10::ScalarType dtype);

/// Constants compare by their bits.
bool is_same(const kernels::Instruction& a, const kernels::Instruction& b);

/// A program over operands of one shape.
struct Pointwise final : Work {
  static constexpr char kKind[] = "pointwise";

  explicit Pointwise(kernels::Program program = {}) : Work(kKind), program(std::move(program)) {}

  bool along_rows() const;

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& /*step*/) const override { return true; }
  bool may_overwrite(const Step& step, size_t input) const override;
  bool may_raise() const override { return false; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  kernels::Program program;
};

}  // namespace stillrun::ops
