// The most arithmetic that one core can do: multiply-adds that wait neither for memory nor for each other.

#include <cstdint>

namespace {

// Enough chains to hide an FMA's latency on every port, and few enough to stay in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

}  // namespace

// Takes every lane of every chain through `x = x * scale + shift`, `steps` times, and returns the FLOPs of that.
// The sum of the lanes goes to `sum`, so that the compiler can drop none of them.
extern "C" std::int64_t multiply_add(std::int64_t steps, float scale, float shift, float* sum) {
  Vector chains[kChains];
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) {
    chains[i] = Vector{} + static_cast<float>(i);  // equal chains would be merged
  }
  for (std::int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (Vector& chain : chains) {
      chain = chain * scale + shift;
    }
  }
  Vector total{};
#pragma GCC unroll 24
  for (const Vector& chain : chains) {
    total += chain;
  }
  *sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    *sum += total[lane];
  }
  return 2 * steps * kChains * kLanes;
}
