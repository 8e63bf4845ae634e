#pragma once

#include "ops/kernels/coded/coding.h"
#include "ops/step.h"

namespace stillrun::ops {

/// Turns float32 into codes of the same shape. Their scales follow them in the output's buffer.
struct Quantize final : Work {
  static constexpr char kKind[] = "quantize";

  explicit Quantize(kernels::Coding coding) : Work(kKind), coding(std::move(coding)) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_raise() const override { return false; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  kernels::Coding coding;
};

/// How the codes of a tensor of that shape lie. The columns of images are axis 1.
TensorSpec codes_spec(const kernels::Coding& coding, const Shape& shape);

/// A new temporary for them and their scales.
TensorView allocate_codes(Trace& trace, const kernels::Coding& coding, const Shape& shape);

}  // namespace stillrun::ops
