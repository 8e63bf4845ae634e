#pragma once

#include <cstdint>

namespace stillrun::kernels {

/// The baseline has vectors of four lanes: SSE2 on x86, and NEON on aarch64.
enum class Isa : uint8_t { Baseline, Avx2, Avx512 };

/// `Loops` is a struct of pointers to inner loops. A source in `simd/`, which is compiled once per instruction set,
/// defines the specialisation for it:
///
///     template <>
///     const ReduceLoops& compiled_loops<ReduceLoops, kIsa>() { ... }
template <class Loops, Isa isa>
const Loops& compiled_loops();

template <class Loops>
const Loops& loops_for([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::Avx512) {
    return compiled_loops<Loops, Isa::Avx512>();
  }
  if (isa == Isa::Avx2) {
    return compiled_loops<Loops, Isa::Avx2>();
  }
#endif
  return compiled_loops<Loops, Isa::Baseline>();
}

}  // namespace stillrun::kernels
