#pragma once

#include "ops/kernels/convolution/winograd_loops.h"

namespace stillrun::kernels {

/// Takes 3x3 filters, stored as [tap, filter], to each pair of points, `point_stride` floats apart. `count` is a
/// multiple of 8, as the width of every panel is. The arithmetic is in float64, so each result is rounded once.
void transform_filters(const WinogradForm& form, const float* taps, int64_t count, float* to, int64_t point_stride);

}  // namespace stillrun::kernels
