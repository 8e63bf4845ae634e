#pragma once

#include "ops/kernels/coded/coding.h"
#include "ops/kernels/formats/format_loops.h"
#include "ops/kernels/product/epilogue.h"

namespace stillrun::kernels {

/// All that a strip on codes reads by column: the weights, their scales and sums, and the epilogue's vectors.
class CodedColumns {
 public:
  CodedColumns(const PanelLayout& layout, const Encoding& encoding, const Epilogue& epilogue, const Codings& codings,
               Isa isa);

  const PanelParts& parts() const { return parts_; }

  /// The derived form is the strips' `sums`. Those depend on the groups of the codes, and so on the CPU.
  Packing packing() const;
  void derive(const float* panels, float* sums) const;

  /// For a block of so many columns.
  int64_t scratch_floats(int64_t columns, bool reads_nibbles) const;

  /// Points the strip at `columns` columns of one group of the layout, from `first` on. Gives their first panel.
  /// Unless the strip reads nibbles, they are expanded in scratch.
  const float* prepare(CodedStrip& strip, const Operands& operands, int64_t group, int64_t first, int64_t columns,
                       float* scratch) const;

 private:
  int64_t expanded_floats() const;
  int64_t panel_index(int64_t group, int64_t column) const;

  PanelLayout layout_;
  Encoding encoding_;
  PanelParts parts_;
  const CodedLoops& loops_;
  const FormatLoops& formats_;
  Finish finish_;
  bool has_zeros_;
  int64_t groups_, group_lines_;  // Of the depth.
  std::vector<float> decode_, encode_;
  float out_zero_ = 0, out_top_ = 0;
};

}  // namespace stillrun::kernels
