#include "runtime/plan/passes/passes.h"

#include "runtime/support/debugging.h"

namespace stillrun {

void optimize(ops::Trace& trace, c10::ArrayRef<TensorView> results, const Options& options,
              const WeightStore& weights) {
  const bool verifies = verifies_passes(options);
  const auto run = [&](c10::function_ref<void(ops::Trace&)> pass, std::string_view name) {
    pass(trace);
    if (verifies) {
      verify(trace, name);
    }
  };
  run([](ops::Trace& /*trace*/) {}, "tracing");
  run(remove_dead_steps, "remove_dead_steps");
  run(remove_duplicates, "remove_duplicates");
  run(hoist_from_loops, "hoist_from_loops");
  run(batch_products, "batch_products");
  run(accumulate_products, "accumulate_products");
  if (options.linear != Linear::Blas) {  // Then no product may become part of another kernel.
    run(fuse_attention, "fuse_attention");
  }
  run(attend_to_halves, "attend_to_halves");
  run(attend_to_pools, "attend_to_pools");
  run(fuse_rms_norm, "fuse_rms_norm");
  run(fuse_pointwise, "fuse_pointwise");
  run(read_through_joins, "read_through_joins");
  run(elide_copies, "elide_copies");
  run([&](ops::Trace& same) { quantize_activations(same, weights, options.winograd); }, "quantize_activations");
  run([&](ops::Trace& same) { skip_dead_rows(same, results); }, "skip_dead_rows");
  run(share_in_place, "share_in_place");
}

void erase_steps(ops::Trace& trace, const std::vector<bool>& erased) {
  std::erase_if(trace.steps, [&](const ops::Step& step) { return erased[&step - trace.steps.data()]; });
}

}  // namespace stillrun
