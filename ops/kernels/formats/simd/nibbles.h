#pragma once

#include "ops/kernels/formats/encoding.h"
#include "ops/kernels/simd/words.h"

namespace stillrun::kernels::STILLRUN_ISA {

constexpr int kRunLines = kNibbleRun / kDepthUnit;

/// The step and the base of a run of nibbles, repeated across each word.
struct Run {
  Words step, base;

  STILLRUN_INLINE static Run of(const float* block, int64_t index) {
    const Words pair = load_words(block) >> static_cast<uint32_t>(16 * index);
#if defined(STILLRUN_NATIVE_AVX512) || defined(STILLRUN_NATIVE_AVX2)
    const auto pick = [&](uint32_t bytes) {
      const Words places = bytes + (as<Words>(lane_numbers()) & 3) * 0x04040404;
      Words picked;
      asm("vpshufb %2, %1, %0" : "=v"(picked) : "v"(pair), "v"(places));
      return picked;
    };
    return {pick(0x80008000), pick(0x01010101)};
#else
    const Words steps = (pair & 0xff) | (pair & 0xff) << 16, bases = (pair & 0xff00) | (pair & 0xff00) << 16;
    return {steps, bases | bases >> 8};
#endif
  }

  /// A nibble times a step stays within its byte, so two can share a multiplication.
  STILLRUN_INLINE Words bytes(Words low_nibbles) const {
    using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
    return as<Words>(as<Bytes>(as<Pairs>(low_nibbles & 0x0f0f0f0f) * as<Pairs>(step)) + as<Bytes>(base));
  }
};

}  // namespace stillrun::kernels::STILLRUN_ISA
