#pragma once

#include "ops/kernels/movement/indexing.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// Reads a table, or makes a changed one, at the positions that indices give. They have the shape of what is moved.
struct Indexing final : Work {
  static constexpr char kKind[] = "indexing";
  using Mode = kernels::Indexing::Mode;
  using Convention = kernels::Indexing::Convention;

  /// The source is absent for a read.
  enum Input : uint8_t { kTable, kSource, kFirstIndex };

  Indexing(Mode mode, Convention convention, Dims table_axes, Dims indexed_axes)
      : Work(kKind),
        mode(mode),
        convention(convention),
        table_axes(std::move(table_axes)),
        indexed_axes(std::move(indexed_axes)) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& /*step*/) const override { return true; }
  bool may_overwrite(const Step& /*step*/, size_t input) const override {
    return input == kTable && mode != Mode::Read;
  }
  bool may_fail_midway() const override { return mode == Mode::Read; }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  Mode mode;
  Convention convention;
  Dims table_axes;    ///< The axis of the table that each axis of what is moved runs along, or -1.
  Dims indexed_axes;  ///< The axis of the table that each index picks from.
};

}  // namespace stillrun::ops
