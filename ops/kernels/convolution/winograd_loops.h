#pragma once

#include "ops/kernels/product/tile.h"

// Winograd's minimal filtering F(m x m, 3 x 3). Along each axis, the filter and a patch of m + 2 pixels are taken to
// as many points, multiplied there, and the products are brought back to m outputs. The points are 0, then pairs
// (p, -p), and last infinity.
namespace stillrun::kernels {

constexpr int kMaxWinogradPatch = 6;

/// The output channels of one step: the widest register tile of any instruction set.
constexpr int64_t kWinogradColumns = 64;

/// Channels-last pixels.
struct WinogradPatch {
  const float* data;
  int64_t y_stride, x_stride;
};

/// Up to `kWinogradColumns` channels of one tile.
struct WinogradTile {
  const float* products;  ///< Whole vectors for each pair of points, `stride` floats apart.
  int64_t stride;
  int64_t channels;

  int64_t rows, columns;  ///< Of the outputs that lie in the image.
  float* out;
  int64_t out_y_stride, out_x_stride;
  WinogradPatch addend;  ///< Its data is null if there is none.

  const Finish* finish;
  const float *scale, *bias;
};

struct WinogradForm {
  int tile;  ///< m
  float finite_points[kMaxWinogradPatch - 1];

  /// Writes the channels at each pair of points, in row-major order, `stride` floats apart. Takes whole vectors.
  void (*transform_input)(const WinogradPatch& patch, int64_t channels, float* to, int64_t stride);

  /// Transforms, finishes and stores a tile. If one of its sums is not finite, or an output is lost in the rounding of
  /// the others, stores nothing and returns false.
  bool (*write_tile)(const WinogradTile& tile);
};

struct WinogradLoops {
  WinogradForm two, four;
};

}  // namespace stillrun::kernels
