#pragma once

#include "ops/kernels/quantized/activation_format.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// Quantizes float32 to a tensor of the same shape. Its scales follow it in the output's buffer.
struct Quantize final : Work {
  static constexpr char kKind[] = "quantize";

  explicit Quantize(kernels::ActivationFormat format) : Work(kKind), format(std::move(format)) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_raise() const override { return false; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  kernels::ActivationFormat format;
};

/// How the quantized activations of a tensor of that shape lie. The columns of images are axis 1.
TensorSpec quantized_spec(const kernels::ActivationFormat& format, const Shape& shape);

/// A new temporary for them and their scales.
TensorView allocate_quantized(Trace& trace, const kernels::ActivationFormat& format, const Shape& shape);

}  // namespace stillrun::ops
