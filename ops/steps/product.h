#pragma once

#include "ops/kernels/product/gemm.h"
#include "ops/steps/contraction.h"

namespace stillrun::ops {

/// A matrix product over any batch axes, which all operands have.
struct Product final : Contraction {
  static constexpr char kKind[] = "product";

  Product(bool blas, const Epilogue& epilogue) : Contraction(kKind, epilogue), blas(blas) {}

  int64_t column_axis(const Step& step) const override { return step.outputs[0].rank() - 1; }
  bool is_blas() const override { return blas; }

  std::optional<kernels::PanelLayout> panels_for_quantized(const Step& step, const Trace& trace) const override;
  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  bool blas;

 private:
  kernels::Gemm as_gemm(const Step& step, const Trace& trace) const;
};

/// Whether our own product kernel may pack this right operand once for all calls.
bool is_packable(const TensorView& right, const Trace& trace);

}  // namespace stillrun::ops
