#pragma once

#include <span>

#include "ops/kernels/formats/packing.h"

namespace stillrun::kernels {

/// Writes the panel that starts at `column` of a `group` of the layout, in any format but Float32. `floats` has it in
/// float32, padded with zeros to whole blocks of nibbles, and is used up.
void round_panel(const PanelLayout& layout, const PanelParts& parts, const Recipe& recipe, int64_t group,
                 int64_t column, std::span<float> floats, float* packed);

}  // namespace stillrun::kernels
