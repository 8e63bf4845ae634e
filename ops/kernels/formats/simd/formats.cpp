#include "ops/kernels/formats/format_loops.h"
#include "ops/kernels/formats/simd/nibbles.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

constexpr int kPanel = kPanelColumns;

template <class Body>
STILLRUN_INLINE void for_each_vector_of_line(Body body) {
  STILLRUN_UNROLL
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    body(lane);
  }
}

template <Vec (*kWiden)(Words)>
void widen_halves(const float* panel, const PanelParts& /*parts*/, int64_t begin, int64_t end, float* to) {
  for (int64_t k = begin; k < end; k += 2, to += 2 * kPanel) {
    for_each_vector_of_line([&](int lane) {
      const Words pair = load_words(panel + k / 2 * kPanel + lane);
      store(to + lane, kWiden(pair));
      store(to + kPanel + lane, kWiden(pair >> 16));
    });
  }
}

STILLRUN_INLINE void widen_bytes(Words bytes, Vec scale, float* to) {
  STILLRUN_UNROLL
  for (int i = 0; i < 4; ++i) {
    store(to + i * kPanel, to_floats(as<Ints>(bytes << (24 - 8 * i)) >> 24) * scale);
  }
}

template <Format kFormat>
void widen_integers(const float* panel, const PanelParts& parts, int64_t begin, int64_t end, float* to) {
  for (int64_t k = begin, group = begin / parts.scale_depth; k < end; ++group) {
    const float* scales = panel + parts.scales + group * kPanel;
    for (const int64_t last = lesser(end, (group + 1) * parts.scale_depth); k < last; k += kDepthUnit) {
      for_each_vector_of_line([&](int lane) {
        Words first, second;
        if constexpr (kFormat == Format::Int8) {
          first = load_words(panel + k / 4 * kPanel + lane);
          second = load_words(panel + (k / 4 + 1) * kPanel + lane);
        } else {
          const float* block = panel + k / kNibbleBlock * kNibbleBlockLines * kPanel + lane;
          const Run run = Run::of(block, k % kNibbleBlock / kNibbleRun);
          const Words nibbles = load_words(block + (1 + k % kNibbleBlock / kDepthUnit) * kPanel);
          first = run.bytes(nibbles);
          second = run.bytes(nibbles >> 4);
        }
        widen_bytes(first, load(scales + lane), to + (k - begin) * kPanel + lane);
        widen_bytes(second, load(scales + lane), to + (k - begin + 4) * kPanel + lane);
      });
    }
  }
}

void expand_nibbles(const float* panel, int64_t blocks, float* to) {
  for (; blocks > 0; --blocks, panel += kNibbleBlockLines * kPanel, to += kNibbleBlock / 4 * kPanel) {
    for_each_vector_of_line([&](int lane) {
      const Run runs[] = {Run::of(panel + lane, 0), Run::of(panel + lane, 1)};
      STILLRUN_UNROLL
      for (int line = 0; line < 2 * kRunLines; ++line) {
        const Words nibbles = load_words(panel + (1 + line) * kPanel + lane);
        store(to + 2 * line * kPanel + lane, as<Vec>(runs[line / kRunLines].bytes(nibbles)));
        store(to + (2 * line + 1) * kPanel + lane, as<Vec>(runs[line / kRunLines].bytes(nibbles >> 4)));
      }
    });
  }
}

void sum_bytes(const float* lines, int64_t count, float* to) {
  for_each_vector_of_line([&](int lane) {
    Ints sums{};
    for (int64_t line = 0; line < count; ++line) {
      const Words bytes = load_words(lines + line * kPanel + lane);
      sums -= (as<Ints>(bytes) >> 24) + (as<Ints>(bytes << 8) >> 24) + (as<Ints>(bytes << 16) >> 24) +
              (as<Ints>(bytes << 24) >> 24);
    }
    store(to + lane, from_bits(sums));
  });
}

constexpr FormatLoops kLoops{
    .widen = {nullptr, widen_halves<from_bfloat16>, widen_halves<from_float16>, widen_integers<Format::Int8>,
              widen_integers<Format::Int4>},
    .expand_nibbles = expand_nibbles,
    .sum_bytes = sum_bytes,
};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const FormatLoops& compiled_loops<FormatLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
