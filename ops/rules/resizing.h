#pragma once

#include "ops/lowering/builder.h"

namespace stillrun::ops {

/// Emits the adaptive average of the axes after batch and channel, to that shape.
TensorView emit_adaptive_mean(Builder& builder, const TensorView& x, const Shape& shape);

}  // namespace stillrun::ops
