#pragma once

// The steps with which a plan leaves out the rows that nobody reads.

#include "ops/kernels/rows/list_rows.h"
#include "ops/trace/step.h"

namespace stillrun::ops {

/// Lists the live rows. Its inputs are those that the parts name.
struct ListRows final : Work {
  static constexpr char kKind[] = "live_rows";

  explicit ListRows(kernels::ListRows parts) : Work(kKind), parts(std::move(parts)) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override { return step.outputs[0].is_contiguous(); }
  bool may_raise() const override { return false; }
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  kernels::ListRows parts;
};

/// Another kind of step, on the rows of a list or on all the others. The list is its last input.
struct OnRows final : Work {
  static constexpr char kKind[] = "on_rows";

  /// The list counts along the axis `outer`, if that is not -1, and within that along `inner`.
  OnRows(std::shared_ptr<const Work> inner_work, int64_t outer, int64_t inner, bool takes_the_dead)
      : Work(kKind), work(std::move(inner_work)), outer(outer), inner(inner), takes_the_dead(takes_the_dead) {}

  bool operands_fit(const Step& step) const override;
  bool strides_fit(const Step& step) const override;
  bool may_overwrite(const Step& step, size_t input) const override;
  bool may_raise() const override { return work->may_raise(); }
  void print(std::ostream& out) const override;
  kernels::KernelPtr lower(const Step& step, Lowering& lowering) const override;

  std::shared_ptr<const Work> work;
  int64_t outer, inner;
  bool takes_the_dead;
};

}  // namespace stillrun::ops
