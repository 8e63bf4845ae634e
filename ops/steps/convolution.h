#pragma once

#include "ops/kernels/convolution/convolution.h"
#include "ops/steps/contraction.h"
#include "ops/steps/sliding.h"

namespace stillrun::ops {

/// Of a batch of images, by constant filters.
struct Convolution final : Contraction {
  static constexpr char kKind[] = "convolution";

  Convolution(const Sliding& sliding, int64_t groups) : Contraction(kKind, {}), sliding(sliding), groups(groups) {}

  int64_t column_axis(const Step& /*step*/) const override { return 1; }
  bool reads_images() const override { return true; }

  std::optional<kernels::PanelLayout> panels_for_quantized(const Step& step, const Trace& trace) const override;
  bool operands_fit(const Step& step) const override;
  void print(std::ostream& out) const override;

  /// Vectors multiply bfloat16 only twice as fast as float32, so widening the weights may be quicker.
  bool winograd_beats_bfloat16(const Step& step) const;

  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  Sliding sliding;
  int64_t groups;
  bool transposed = false;  ///< The filters have the usual axes all the same, outputs first.

 private:
  kernels::Convolution as_kernel(const Step& step) const;
};

}  // namespace stillrun::ops
