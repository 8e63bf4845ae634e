#pragma once

#include "ops/kernels/formats/encoding.h"
#include "ops/kernels/isa.h"

namespace stillrun::kernels {

/// How one panel is rounded.
struct PanelRounding {
  const PanelParts& parts;
  bool has_scales;       ///< The panel holds those that the weight came with. Otherwise they are chosen.
  bool has_shifts;       ///< Its inputs are quantized.
  const float* factors;  ///< For each step of the depth, or null.
  const float* means;    ///< The same, after smoothing.
};

/// Each gives the same bits on every instruction set. A panel of floats is padded with zeros to whole blocks of
/// nibbles.
struct RoundingLoops {
  /// Writes a panel in any format but Float32, over zeros. `floats` is used up.
  void (*round_panel)(const PanelRounding& rounding, float* floats, float* packed);

  /// Adds the square of each weight to `energies`, a panel too. Each column is first scaled to a mean square of 1.
  void (*add_energies)(const float* floats, int64_t depth, float* energies);

  void (*widen_plain)(Format format, const uint16_t* halves, int64_t count, float* floats);
};

}  // namespace stillrun::kernels
