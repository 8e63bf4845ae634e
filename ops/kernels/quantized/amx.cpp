#include "ops/kernels/quantized/amx.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "ops/kernels/integers.h"

namespace stillrun::kernels {
namespace {

// Two tiles each way, and a depth that is whole tiles.
constexpr int64_t kSide = kAmxRows, kDepth = 3 * kAmxSide;

/// For bfloat16 they hold small whole numbers, whose sums are exact in any order.
std::vector<float> sample_words(Dot dot, uint32_t seed) {
  std::mt19937 random(seed);
  const auto half = [&] { return std::bit_cast<uint32_t>(static_cast<float>(random() % 64) - 32) >> 16; };
  std::vector<float> words(kSide * kDepth);
  std::ranges::generate(words, [&] {
    return std::bit_cast<float>(dot == Dot::BFloat16 ? half() << 16 | half() : static_cast<uint32_t>(random()));
  });
  return words;
}

std::vector<float> by_vectors(Dot dot, const WordProduct& product, const QuantParams& scale) {
  static constexpr Finish kPlainStore;
  const std::vector<float> ones(kSide, 1), zeros(kSide);
  const Segment segment{0, 0, kDepth};
  std::vector<float> out(kSide * kSide);
  QuantizedStrip strip{{.end = kSide,
                        .segments = &segment,
                        .segment_count = 1,
                        .b = product.b,
                        .panel_stride = product.panel_stride,
                        .finish = &kPlainStore,
                        .scale = ones.data(),
                        .bias = zeros.data()}};
  strip.groups = 1;
  strip.a_gain = 1;
  strip.a_scales[0] = &scale;
  for (int64_t row = 0; row < kSide; ++row) {
    strip.a[0] = product.a + row * kDepth;
    strip.out[0] = out.data() + row * kSide;
    loops_for<QuantizedLoops>(Isa::Avx512).dots[static_cast<size_t>(dot)].multiply[1](strip);
  }
  return out;
}

bool agrees_on(Dot dot, const AmxLoops& amx) {
  const std::vector<float> a = sample_words(dot, 1), b = sample_words(dot, 2);
  std::vector<float> out(kSide * kSide);
  const WordProduct product{a.data(), kSide,      kDepth, b.data(), kSide, kDepth * kPanelColumns,
                            kDepth,   out.data(), kSide};
  const QuantParams scale{.scale = 1, .zero = 0};
  const std::vector<const QuantParams*> scales(kSide, &scale);
  const AmxScope scope(&amx);
  dot == Dot::BFloat16 ? amx.multiply_bfloat16(product) : amx.multiply_bytes(product, {kDepth, scales.data(), 1});
  return out == by_vectors(dot, product, scale);
}

const AmxLoops* checked_loops() {
#if defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  const AmxLoops& amx = compiled_loops<AmxLoops, Isa::Avx512>();
  if ((amx.is_modelled || syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) && agrees_with_vectors(amx)) {
    return &amx;
  }
#endif
  return nullptr;
}

}  // namespace

bool agrees_with_vectors(const AmxLoops& amx) {
  return agrees_on(Dot::Vnni, amx) && agrees_on(Dot::BFloat16, amx);
}

void stage_for_amx(const float* row, std::span<const Segment> segments, float* to) {
  int64_t depth = 0;
  for (const Segment& segment : segments) {
    std::memcpy(to + depth, row + segment.a_offset, segment.depth * sizeof(float));
    depth += segment.depth;
  }
  if (const int64_t rest = depth % kAmxSide; rest != 0) {
    float* const last = to + depth - rest;
    std::memmove(last + kAmxSide - rest, last, rest * sizeof(float));
    std::memset(last, 0, (kAmxSide - rest) * sizeof(float));
  }
}

const AmxLoops* amx_for(int64_t rows, int64_t depth, Target target) {
  // Fewer rows wait for memory, and vectors read more panels at once.
  if (target.isa != Isa::Avx512 || !target.extensions.amx || rows < kAmxSide || depth < kAmxSide) {
    return nullptr;
  }
  static const AmxLoops* const amx = checked_loops();
  return amx;
}

}  // namespace stillrun::kernels
