#include "ops/kernels/convolution/winograd_loops.h"
#include "ops/kernels/product/simd/finish.h"
#include "ops/kernels/simd/math.h"

// For a finite point, `to_points` weighs the pixels by the coefficients of the polynomial whose roots are the other
// finite points. For infinity the roots are all of them. `from_points` weighs output i by each point's i-th power.
namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

STILLRUN_INLINE Vec scaled_sum(float scale, Vec x, Vec rest) {
  return fma(splat(scale), x, rest);
}

struct Two {
  static constexpr int kTile = 2;

  STILLRUN_INLINE static void to_points(const Vec (&d)[4], Vec (&at)[4]) {
    at[0] = d[2] - d[0];
    at[1] = d[2] + d[1];
    at[2] = d[2] - d[1];
    at[3] = d[3] - d[1];
  }

  STILLRUN_INLINE static void from_points(const Vec (&at)[4], Vec (&y)[2]) {
    y[0] = at[0] + (at[1] + at[2]);
    y[1] = at[3] + (at[1] - at[2]);
  }
};

struct Four {
  static constexpr int kTile = 4;

  // Points that are nearly reciprocal keep the coefficients close to 1, which limits how much they amplify rounding
  // errors. The powers of these two are exact in float32.
  static constexpr float kP = 0.625F, kQ = 1.5F;
  static constexpr float kP2 = kP * kP, kQ2 = kQ * kQ;

  STILLRUN_INLINE static void to_points(const Vec (&d)[6], Vec (&at)[6]) {
    const Vec p_even = scaled_sum(-kQ2, d[2], d[4]), p_odd = scaled_sum(-kQ2, d[1], d[3]);
    const Vec q_even = scaled_sum(-kP2, d[2], d[4]), q_odd = scaled_sum(-kP2, d[1], d[3]);
    at[0] = scaled_sum(kP2 * kQ2, d[0], scaled_sum(-kP2, d[2], p_even));
    at[1] = scaled_sum(kP, p_odd, p_even);
    at[2] = scaled_sum(-kP, p_odd, p_even);
    at[3] = scaled_sum(kQ, q_odd, q_even);
    at[4] = scaled_sum(-kQ, q_odd, q_even);
    at[5] = scaled_sum(-kP2, p_odd, scaled_sum(-kQ2, d[3], d[5]));
  }

  STILLRUN_INLINE static void from_points(const Vec (&at)[6], Vec (&y)[4]) {
    const Vec p_even = at[1] + at[2], p_odd = at[1] - at[2];
    const Vec q_even = at[3] + at[4], q_odd = at[3] - at[4];
    y[0] = at[0] + (p_even + q_even);
    y[1] = scaled_sum(kP, p_odd, kQ * q_odd);
    y[2] = scaled_sum(kP2, p_even, kQ2 * q_even);
    y[3] = scaled_sum(kP2 * kP, p_odd, scaled_sum(kQ2 * kQ, q_odd, at[5]));
  }
};

/// Applies a transform from `In` vectors to `Out` along the rows of a square, and then along its columns.
template <int In, int Out, auto Transform, class Read, class Write>
STILLRUN_INLINE void transform_square(Read read, Write write) {
  Vec columns[Out][In];
  for (int y = 0; y < In; ++y) {
    Vec row[In], result[Out];
    STILLRUN_UNROLL
    for (int x = 0; x < In; ++x) {
      row[x] = read(y, x);
    }
    Transform(row, result);
    STILLRUN_UNROLL
    for (int x = 0; x < Out; ++x) {
      columns[x][y] = result[x];
    }
  }
  for (int x = 0; x < Out; ++x) {
    Vec result[Out];
    Transform(columns[x], result);
    STILLRUN_UNROLL
    for (int y = 0; y < Out; ++y) {
      write(y, x, result[y]);
    }
  }
}

template <class Form>
void transform_input(const WinogradPatch& patch, int64_t channels, float* to, int64_t stride) {
  constexpr int kPatch = Form::kTile + 2;
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    transform_square<kPatch, kPatch, Form::to_points>(
        [&](int y, int x) { return load(patch.data + y * patch.y_stride + x * patch.x_stride + channel); },
        [&](int y, int x, Vec value) { store(to + (y * kPatch + x) * stride + channel, value); });
  }
}

constexpr int kVectors = kWinogradColumns / kLanes;

/// Applies the epilogue to the sums of one output, `Vectors` at a time and then ever fewer.
template <int Vectors>
STILLRUN_INLINE void finish_pixel(const Vec* sums, const Destination& to, int64_t channel, int64_t end) {
  for (; end - channel > (Vectors - 1) * kLanes; channel += Vectors * kLanes, sums += Vectors) {
    Vec registers[1][Vectors];
    for_each_register<1, Vectors>([&](int, int v) { registers[0][v] = sums[v]; });
    finish_and_store(registers, to, channel, end - channel - (Vectors - 1) * kLanes);
  }
  if constexpr (Vectors > 1) {
    finish_pixel<Vectors / 2>(sums, to, channel, end);
  }
}

/// The rounding errors of a tile follow its largest sums. An output may be this many times smaller than their mean.
constexpr float kWidestRange = 128;

/// Whether the transform can have kept every output of the image. `sizes` adds up the magnitudes of each one's sums.
template <int Tile>
STILLRUN_INLINE bool holds_range(const Vec (&sizes)[Tile][Tile], const WinogradTile& tile) {
  Vec totals[Tile] = {};
  for_each_register<Tile, Tile>([&](int y, int x) { totals[x] += sizes[y][x]; });
  for_each_register<1, Tile - 1>([&](int, int x) { totals[0] += totals[x + 1]; });
  const Vec least = sum_of_lanes(totals[0]) * (1 / (kWidestRange * Tile * Tile * kLanes));
  bool holds = least[0] < kInfinity;
  for_each_register<Tile, Tile>([&](int y, int x) __attribute__((always_inline)) {
    holds &= y >= tile.rows || x >= tile.columns || any(sizes[y][x] >= least);
  });
  return holds;
}

template <class Form>
bool write_tile(const WinogradTile& tile) {
  constexpr int kTile = Form::kTile, kPatch = kTile + 2;
  Vec sums[kTile][kTile][kVectors];
  Vec sizes[kTile][kTile] = {};
  for (int64_t v = 0; v * kLanes < tile.channels; ++v) {
    transform_square<kPatch, kTile, Form::from_points>(
        [&](int y, int x) { return load(tile.products + (y * kPatch + x) * tile.stride + v * kLanes); },
        [&](int y, int x, Vec value) {
          sums[y][x][v] = value;
          sizes[y][x] += abs(value);
        });
  }

  if (!holds_range(sizes, tile)) {
    return false;
  }

  const WinogradPatch& addends = tile.addend;
  for (int64_t y = 0; y < tile.rows; ++y) {
    for (int64_t x = 0; x < tile.columns; ++x) {
      float* out = tile.out + y * tile.out_y_stride + x * tile.out_x_stride;
      const float* addend =
          addends.data != nullptr ? addends.data + y * addends.y_stride + x * addends.x_stride : nullptr;
      finish_pixel<lesser(kVectors, 8)>(sums[y][x], {*tile.finish, tile.scale, tile.bias, &addend, &out}, 0,
                                        tile.channels);
    }
  }
  return true;
}

constexpr WinogradLoops kLoops{
    .two = {Two::kTile, {0, 1, -1}, transform_input<Two>, write_tile<Two>},
    .four = {Four::kTile, {0, Four::kP, -Four::kP, Four::kQ, -Four::kQ}, transform_input<Four>, write_tile<Four>},
};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const WinogradLoops& compiled_loops<WinogradLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
