#include <ATen/Version.h>
#include <ATen/cpu/Utils.h>
#include <unistd.h>

#include <algorithm>

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

Isa best_isa() {
  static const Isa isa = [] {
    const std::string capability = at::get_cpu_capability();
    return capability == "AVX512" ? Isa::Avx512 : capability == "AVX2" ? Isa::Avx2 : Isa::Baseline;
  }();
  return isa;
}

Caches Caches::of_this_cpu() {
  // A system that does not know says 0, and a cache that cores share counts for less than its size.
  const auto floats = [](int name, int64_t least_kib, int64_t most_kib) {
    return std::clamp<int64_t>(sysconf(name), least_kib << 10, most_kib << 10) / int64_t{sizeof(float)};
  };
  static const Caches caches{floats(_SC_LEVEL1_DCACHE_SIZE, 32, 64), floats(_SC_LEVEL2_CACHE_SIZE, 256, 2048)};
  return caches;
}

Extensions Extensions::of_this_cpu() {
  static const Extensions extensions = [] {
    const auto capabilities = at::cpu::get_cpu_capabilities();
    const auto has = [&](const char* flag) { return capabilities.contains(flag) && capabilities.at(flag).toBool(); };
    return Extensions{has("avx_vnni"), has("avx512_vnni"), has("avx512_bf16")};
  }();
  return extensions;
}

std::string_view name(Isa isa) {
  return isa == Isa::Avx512 ? "avx512" : isa == Isa::Avx2 ? "avx2" : "baseline";
}

}  // namespace stillrun::kernels
