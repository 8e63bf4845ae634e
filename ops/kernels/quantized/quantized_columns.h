#pragma once

#include "ops/kernels/formats/format_loops.h"
#include "ops/kernels/product/epilogue.h"
#include "ops/kernels/quantized/activation_format.h"

namespace stillrun::kernels {

/// All that a strip on quantized activations reads by column: the weights, their scales and sums, and the epilogue's
/// vectors.
class QuantizedColumns {
 public:
  QuantizedColumns(const PanelLayout& layout, const Encoding& encoding, const Epilogue& epilogue,
                   const OperandFormats& formats, Isa isa);

  const PanelParts& parts() const { return parts_; }

  /// The derived form is the strips' `sums`. Those depend on the groups of the activations, and so on the CPU.
  Packing packing() const;
  void derive(const float* panels, float* sums) const;

  /// For a block of so many columns.
  int64_t scratch_floats(int64_t columns, bool reads_nibbles) const;

  /// Points the strip at `columns` columns of one group of the layout, from `first` on. Gives their first panel.
  /// Unless the strip reads nibbles, they are expanded in scratch.
  const float* prepare(QuantizedStrip& strip, const Operands& operands, int64_t group, int64_t first, int64_t columns,
                       bool with_sums, float* scratch) const;

  /// Then writes the strip's `scale` and `bias` to the same scratch. Its `a_gain` must be set.
  void combine(QuantizedStrip& strip, const Operands& operands, int64_t group, int64_t first, float* scratch) const;

 private:
  int64_t expanded_floats() const;
  int64_t panel_index(int64_t group, int64_t column) const;

  PanelLayout layout_;
  Encoding encoding_;
  PanelParts parts_;
  const QuantizedLoops& loops_;
  const FormatLoops& format_loops_;
  Finish finish_;
  bool has_zeros_, is_rectified_ = false;
  int64_t groups_, group_lines_;  // Of the depth.
  std::vector<float> decode_, encode_;
  float out_zero_ = 0, out_top_ = 0;
};

}  // namespace stillrun::kernels
