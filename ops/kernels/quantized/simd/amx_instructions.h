#pragma once

// AMX's instructions. They are assembly, since GCC 12's intrinsics do not tell the compiler what memory they read.
// With STILLRUN_EMULATE_DOTS they are a model in plain C++, so the kernels can be tested on any CPU.

#include "ops/kernels/quantized/amx_loops.h"
#include "ops/kernels/simd/words.h"

namespace stillrun::kernels::STILLRUN_ISA::tile {

#if defined(STILLRUN_EMULATE_DOTS)

constexpr bool kIsModelled = true;

struct Registers {
  uint32_t words[8][kAmxSide][kAmxSide];
  bool are_configured;
};

inline thread_local Registers registers;

/// The CPU too faults on a tile that is not configured.
template <int kTile>
auto& rows_of() {
  if (!registers.are_configured) {
    __builtin_trap();
  }
  return registers.words[kTile];
}

inline void configure() {
  registers = {.words = {}, .are_configured = true};
}

inline void release() {
  registers.are_configured = false;
}

template <int kTile>
void zero() {
  __builtin_memset(rows_of<kTile>(), 0, sizeof rows_of<kTile>());
}

template <int kTile>
void load(const float* from, int64_t stride) {
  for (int row = 0; row < kAmxSide; ++row) {
    __builtin_memcpy(rows_of<kTile>()[row], from + row * stride, 4 * kAmxSide);
  }
}

template <int kTile>
void store(float* to, int64_t stride) {
  for (int row = 0; row < kAmxSide; ++row) {
    __builtin_memcpy(to + row * stride, rows_of<kTile>()[row], 4 * kAmxSide);
  }
}

inline Vec without_subnormals(Vec x) {
  const Words word = as<Words>(x);
  return as<Vec>((word & 0x7f800000) == 0 ? word & 0x80000000 : word);
}

/// The first halves of the words have a sum of their own, and so do the second.
inline Words add_bfloat16(Words sums, const uint32_t* a, const float* b) {
  Vec halves[2] = {};
  for (int k = 0; k < kAmxSide; ++k) {
    for (int half = 0; half < 2; ++half) {
      const auto number = [&](Words word) { return without_subnormals(from_bfloat16(word >> 16 * half)); };
      halves[half] =
          without_subnormals(fma(number(a[k] + Words{}), number(load_words(b + k * kAmxSide)), halves[half]));
    }
  }
  return as<Words>(without_subnormals(without_subnormals(as<Vec>(sums)) + without_subnormals(halves[0] + halves[1])));
}

inline Words add_bytes(Words sums, const uint32_t* a, const float* b) {
  for (int k = 0; k < kAmxSide; ++k) {
    for (int shift = 0; shift < 32; shift += 8) {
      sums += as<Words>(as<Ints>(load_words(b + k * kAmxSide) << (24 - shift)) >> 24) * (a[k] >> shift & 0xff);
    }
  }
  return sums;
}

template <Dot kDot, int kSums, int kA, int kB>
void multiply() {
  const auto add = kDot == Dot::BFloat16 ? add_bfloat16 : add_bytes;
  for (int row = 0; row < kAmxSide; ++row) {
    for (int lane = 0; lane < kAmxSide; lane += kLanes) {
      auto* sums = reinterpret_cast<float*>(rows_of<kSums>()[row] + lane);
      const auto* b = reinterpret_cast<const float*>(rows_of<kB>()[0] + lane);
      STILLRUN_ISA::store(sums, as<Vec>(add(load_words(sums), rows_of<kA>()[row], b)));
    }
  }
}

#else

constexpr bool kIsModelled = false;

inline void configure() {
  struct alignas(64) Configuration {
    uint8_t palette = 1, unused[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Configuration kWholeTiles;
  asm volatile("ldtilecfg %0" : : "m"(kWholeTiles));
}

inline void release() {
  asm volatile("tilerelease");
}

template <int kTile>
STILLRUN_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
STILLRUN_INLINE void load(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(4 * stride), "i"(kTile) : "memory");
}

template <int kTile>
STILLRUN_INLINE void store(float* to, int64_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(4 * stride), "i"(kTile) : "memory");
}

template <Dot kDot, int kSums, int kA, int kB>
STILLRUN_INLINE void multiply() {
  if constexpr (kDot == Dot::BFloat16) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  } else {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  }
}

#endif

}  // namespace stillrun::kernels::STILLRUN_ISA::tile
