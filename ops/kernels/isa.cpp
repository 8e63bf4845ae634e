#include <ATen/Version.h>
#include <ATen/cpu/Utils.h>
#include <c10/util/env.h>

#include <algorithm>

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {
namespace {

c10::IValue capability(const char* name, const c10::IValue& otherwise) {
  const auto capabilities = at::cpu::get_cpu_capabilities();
  return capabilities.contains(name) ? capabilities.at(name) : otherwise;
}

}  // namespace

Isa best_isa() {
  static const Isa isa = [] {
    const std::string chosen = at::get_cpu_capability();
    return chosen == "AVX512" ? Isa::Avx512 : chosen == "AVX2" ? Isa::Avx2 : Isa::Baseline;
  }();
  return isa;
}

Caches Caches::of_this_cpu() {
  // A system that does not know says 0, and a cache that cores share counts for less than its size.
  const auto floats = [](const char* name, int64_t least_kib, int64_t most_kib) {
    return std::clamp(capability(name, 0).toInt(), least_kib << 10, most_kib << 10) / int64_t{sizeof(float)};
  };
  static const Caches caches{floats("l1d_cache_size", 32, 64), floats("l2_cache_size", 256, 2048)};
  return caches;
}

Extensions Extensions::of_this_cpu() {
  const auto has = [](const char* flag) { return capability(flag, false).toBool(); };
  static const Extensions extensions = [&] {
    Extensions found{has("avx_vnni"), has("avx512_vnni"), has("dot"), has("avx512_bf16") || has("bf16")};
    found.amx = has("amx_int8") && has("amx_bf16") && found.avx512_vnni && found.bfloat16 &&
                c10::utils::check_env("STILLRUN_AMX") != false;
    return found;
  }();
  return extensions;
}

Vendor vendor_of_this_cpu() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") ? Vendor::Amd : __builtin_cpu_is("intel") ? Vendor::Intel : Vendor::Other;
#else
  return Vendor::Other;
#endif
}

std::string_view name(Isa isa) {
  return isa == Isa::Avx512 ? "avx512" : isa == Isa::Avx2 ? "avx2" : "baseline";
}

}  // namespace stillrun::kernels
