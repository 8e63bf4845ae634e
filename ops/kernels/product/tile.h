#pragma once

#include "ops/kernels/panels.h"
#include "ops/kernels/pointwise/elementwise_loops.h"

// The register tile behind products and convolutions. It multiplies a few rows of A by columns of B, where B is laid
// out in panels.
namespace stillrun::kernels {

// 6 rows x 2 vectors of sums, 2 vectors of B and 1 broadcast fill 15 of AVX2's 16 registers. With 32 registers the
// tile is four vectors wide, which unlike 12 rows leaves enough integer registers for a pointer to each row.
constexpr int kTileRows = 6;

/// The rows of the next strip when `left` remain. The last three strips are evened out, as low ones are slower.
static constexpr int64_t strip_height(int64_t left) {
  return left > 3 * kTileRows   ? kTileRows
         : left > 2 * kTileRows ? (left + 2) / 3
         : left > kTileRows     ? (left + 1) / 2
                                : left;
}

/// An `Epilogue` as the inner loops want it.
struct Finish {
  float alpha = 1, beta = 1;
  bool gates = false;
  bool clamps = false;  ///< The activation is a clamp to [low, high], done in registers.
  float low = 0, high = 0;
  OpLoop activation = nullptr;  ///< Any other activation.
  int constant_count = 0;
  float constants[kMaxArity - 1] = {};
};

struct Epilogue;
Finish make_finish(const Epilogue& epilogue, Isa isa);

/// A run of the depth, such as the taps of a convolution that are adjacent in memory.
struct Segment {
  int64_t a_offset;  ///< Added to the pointer of each row.
  int64_t b_offset;  ///< In floats, so a multiple of `b_step`.
  int64_t depth;
};

/// Up to `kTileRows` rows of a product: `out[row][c] = finish(sum of a[row][k] * b[k][c])` over all the segments,
/// for `c` in `[begin, end)`. Every pointer is to column 0, and `begin` is a multiple of the panel's width.
struct Strip {
  const float* a[kTileRows];
  float* out[kTileRows];
  const float* addend[kTileRows];  ///< The first is null if there is none.
  int64_t begin, end;

  const Segment* segments;
  int64_t segment_count;

  /// Whole vectors of B are read. Rows that are not packed serve too, with a `panel_stride` of the panel's width.
  const float* b;
  int64_t b_step, panel_stride;

  const Finish* finish;
  const float* scale = nullptr;
  const float* bias = nullptr;

  /// The sums over earlier parts of the depth, if any, in whole vectors.
  const float* partial = nullptr;
  int64_t partial_stride = 0;

  /// Tiles of 4 rows and more fetch into L2 from this address on, moving `prefetch_step` bytes for each step of the
  /// depth. That can cover half as many bytes as they read of B.
  const void* prefetch = nullptr;
  int64_t prefetch_step = 0;
  int64_t prefetch_gap = 64;  ///< In bytes, between the lines that one step fetches.
};

/// A matrix with any strides.
struct Matrix {
  const float* data;
  int64_t rows, columns;
  int64_t row_stride, column_stride;
};

struct TileLoops {
  int lanes;

  /// By the number of rows: the columns of the widest tile, rounded up to a panel, and the loop.
  int width[kTileRows + 1];
  void (*multiply[kTileRows + 1])(const Strip& strip);

  /// Writes `b.rows` steps of each of the panels, which lie `panel_stride` floats apart.
  void (*pack)(const Matrix& b, float* panels, int64_t panel_stride);
};

}  // namespace stillrun::kernels
