#pragma once

#include <cstdint>

// Winograd's minimal filtering F(m x m, 3 x 3). Along each axis, the filter and a patch of m + 2 pixels are taken to
// as many points, multiplied there, and the products are brought back to m outputs. The points are 0, then pairs
// (p, -p), and last infinity.
namespace stillrun::kernels {

constexpr int kMaxWinogradPatch = 6;

/// Channels-last pixels.
struct WinogradPatch {
  const float* data;
  int64_t y_stride, x_stride;
};

struct WinogradForm {
  int tile;  ///< m
  float finite_points[kMaxWinogradPatch - 1];

  /// Writes the channels at each pair of points, in row-major order, `stride` floats apart. Takes whole vectors.
  void (*transform_input)(const WinogradPatch& patch, int64_t channels, float* to, int64_t stride);

  /// Writes the outputs of a tile in row-major order, in whole vectors. Returns whether all of them are finite.
  bool (*transform_output)(const float* from, int64_t stride, int64_t channels, float* to, int64_t pixel_stride);
};

struct WinogradLoops {
  WinogradForm two, four;
};

}  // namespace stillrun::kernels
