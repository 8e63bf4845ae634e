#include <ATen/Version.h>

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

Isa best_isa() {
  static const Isa isa = [] {
    const std::string capability = at::get_cpu_capability();
    return capability == "AVX512" ? Isa::Avx512 : capability == "AVX2" ? Isa::Avx2 : Isa::Baseline;
  }();
  return isa;
}

std::string_view name(Isa isa) {
  return isa == Isa::Avx512 ? "avx512" : isa == Isa::Avx2 ? "avx2" : "baseline";
}

}  // namespace stillrun::kernels
