#pragma once

#include "ops/kernels/formats/format_loops.h"
#include "ops/kernels/product/strips.h"

namespace stillrun::kernels {

/// Shows a weight in any format as panels of float32: where it lies if it is that already, and else block by block in
/// scratch. Widening a block once costs less than widening it in the registers of each strip that passes over it.
class PanelReader {
 public:
  /// Columns `[column, column + columns)` of one group of the layout, and steps `[k, k + depth)` of the padded depth.
  struct Block {
    int64_t group = 0, column = 0, columns = 0, k = 0, depth = 0;
  };

  PanelReader(const PanelLayout& layout, const Encoding& encoding, Isa isa);

  const PanelParts& parts() const { return parts_; }
  bool widens() const { return parts_.format != Format::Float32; }
  Packing packing(size_t input = 1) const { return {.input = input, .panels = layout_, .encoding = encoding_}; }

  /// For a block of that size.
  int64_t scratch_floats(int64_t columns, int64_t depth) const {
    return widens() ? round_up(columns, kPanelColumns) * (round_up(depth, kDepthUnit) + kDepthUnit) : 0;
  }

  /// The view starts at the block's first column and step.
  PanelView read(const float* packed, const Block& block, float* scratch) const {
    return widens() ? widen(packed, block, scratch)
                    : PanelView{panel(packed, block) + block.k * kPanelColumns, kPanelColumns, parts_.panel_floats};
  }

  /// Has strips over so many rows fetch the block.
  Lookahead lookahead(const TileLoops& tiles, const float* packed, const Block& block, int64_t rows) const {
    const int64_t first = widens() ? parts_.lines(block.k) : block.k;
    const int64_t lines = widens() ? parts_.lines(block.depth) : block.depth;
    return {tiles, panel(packed, block), parts_.panel_floats, rows, block.columns, first, lines, parts_.scales};
  }

 private:
  const float* panel(const float* packed, const Block& block) const {
    return packed + block.group * parts_.group_floats + block.column / kPanelColumns * parts_.panel_floats;
  }

  PanelView widen(const float* packed, const Block& block, float* scratch) const;

  PanelLayout layout_;
  Encoding encoding_;
  PanelParts parts_;
  WidenLoop loop_;
};

}  // namespace stillrun::kernels
