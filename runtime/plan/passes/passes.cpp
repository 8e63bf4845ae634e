#include "runtime/plan/passes/passes.h"

namespace stillrun {

void optimize(ops::Trace& trace, bool blas_only) {
  remove_dead_steps(trace);
  remove_duplicates(trace);
  hoist_from_loops(trace);
  batch_products(trace);
  accumulate_products(trace);
  if (!blas_only) {
    fuse_attention(trace);
  }
  fuse_pointwise(trace);
  elide_copies(trace);
  share_in_place(trace);
}

void erase_steps(ops::Trace& trace, const std::vector<bool>& erased) {
  std::erase_if(trace.steps, [&](const ops::Step& step) { return erased[&step - trace.steps.data()]; });
}

}  // namespace stillrun
