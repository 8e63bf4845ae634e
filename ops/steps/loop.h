#pragma once

#include <ostream>

#include "ops/trace/step.h"

namespace stillrun::ops {

/// An end of a loop. It has no operands and no kernel.
struct LoopEdge : Work {
  bool operands_fit(const Step& step) const final { return step.inputs.empty() && step.outputs.empty(); }
  bool may_raise() const final { return false; }
  kernels::KernelPtr lower(const Step& /*step*/, Lowering& /*lowering*/) const final { return nullptr; }

 protected:
  using Work::Work;
};

/// The steps between the two run `trips` times. Loops do not nest.
struct LoopBegin final : LoopEdge {
  static constexpr char kKind[] = "loop";

  explicit LoopBegin(int64_t trips) : LoopEdge(kKind), trips(trips) {}

  void print(std::ostream& out) const override { out << " trips=" << trips; }

  int64_t trips;
};

struct LoopEnd final : LoopEdge {
  static constexpr char kKind[] = "end_loop";

  LoopEnd() : LoopEdge(kKind) {}
};

}  // namespace stillrun::ops
