#pragma once

// Between a weight as PyTorch has it, in float32, bfloat16 or float16, and its panels in any format.

#include <vector>

#include "ops/kernels/formats/encoding.h"

namespace stillrun::kernels {

/// How to round a weight. Each list may be empty.
struct Recipe {
  Encoding encoding;

  // For each input of each group of the layout.
  std::vector<float> factors;  ///< If the encoding is smoothed.
  std::vector<float> means;    ///< Of the inputs before smoothing. Rounding then leaves each result's mean as it was.

  /// Those that the weight was quantised with, over [column, line of scales]. Otherwise they are chosen.
  std::vector<float> scales;
};

void pack(const PanelLayout& layout, const Recipe& recipe, Format plain_format, const void* plain, float* packed);
void unpack(const PanelLayout& layout, const Encoding& encoding, const float* packed, Format plain_format, void* plain);

/// The mean square of each input's weights, after each column's have been scaled to a mean square of 1.
std::vector<float> input_energies(const PanelLayout& layout, Format plain_format, const void* plain);

/// Whether packing in the plain format would give these very bytes. It needs memory for one panel only.
bool packs_to(const PanelLayout& layout, Format format, const void* plain, const float* packed);

}  // namespace stillrun::kernels
