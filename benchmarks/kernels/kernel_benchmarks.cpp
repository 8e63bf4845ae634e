// Times each timed case of the kernel tests: a run, making the kernel, and the same work in ATen.

#include <ATen/Parallel.h>
#include <benchmark/benchmark.h>

#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

/// A partial load beside a guard page takes a slow path in the processor, which would swamp the small cases.
Tensors unguarded(Tensors tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined()) {
      tensor = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(tensor);
    }
  }
  return tensors;
}

template <class Body>
void add_benchmark(const Case& of, const std::string& suffix, Body body) {
  const auto measure = [=](benchmark::State& state) {
    const Problem problem = of.build();
    const Target target{.threads = at::get_num_threads()};
    const Call call(problem.make(target), unguarded(problem.inputs), unguarded(problem.outputs));
    for (auto _ : state) {
      body(problem, target, call);
    }
    if (problem.flops > 0 && suffix != "/make") {
      state.counters["FLOP"] = benchmark::Counter(problem.flops, benchmark::Counter::kIsIterationInvariantRate);
    }
  };
  benchmark::RegisterBenchmark((of.name + suffix).c_str(), measure)->UseRealTime();
}

void add_benchmarks() {
  for (const Case& of : cases()) {
    if (of.is_timed) {
      add_benchmark(of, "/run", [](const Problem&, Target, const Call& call) { call.run(); });
      add_benchmark(of, "/make", [](const Problem& problem, Target target, const Call&) { problem.make(target); });
      add_benchmark(of, "/aten", [](const Problem& problem, Target, const Call&) { problem.eager(); });
    }
  }
}

}  // namespace
}  // namespace stillrun::kernels::testing

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  stillrun::kernels::testing::add_benchmarks();
  benchmark::RunSpecifiedBenchmarks();
}
