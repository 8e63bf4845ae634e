#pragma once

#include "ops/kernels/product/epilogue.h"
#include "ops/kernels/quantized/activation_format.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// The inputs of a contraction. The last three may be absent; the addend has the output's shape.
enum ContractionInput : uint8_t { kLeft, kRight, kScale, kBias, kAddend };

/// `activation(alpha * sum * scale + bias + beta * addend)`. With `gates`, the addend multiplies instead.
struct Epilogue {
  double alpha = 1, beta = 1;
  kernels::Activation activation;
  bool gates = false;

  /// Whether a later scaling or sum can still join it.
  bool is_linear() const { return !activation.op && !gates; }
};

/// What products and convolutions have in common: sums of products, and then an epilogue.
class Contraction : public Work {
 public:
  /// The axis of the output along which the scale and the bias run.
  virtual int64_t column_axis(const Step& step) const = 0;

  /// BLAS applies alpha and the addend, and nothing else of an epilogue.
  virtual bool is_blas() const { return false; }

  virtual bool reads_images() const { return false; }

  /// The panels in which it reads its right operand, if it could multiply those by quantized activations.
  virtual std::optional<kernels::PanelLayout> panels_for_quantized(const Step& step, const Trace& trace) const = 0;

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_overwrite(const Step& /*step*/, size_t input) const override {
    return input == kAddend && !formats.addend && !formats.out;
  }
  bool may_raise() const override { return false; }
  Contraction* contraction() final { return this; }
  void print(std::ostream& out) const override;

  Epilogue epilogue;
  kernels::OperandFormats formats;

 protected:
  Contraction(const char* kind, const Epilogue& epilogue) : Work(kind), epilogue(epilogue) {}

  kernels::Epilogue lower_epilogue(const Step& step) const;
};

}  // namespace stillrun::ops
