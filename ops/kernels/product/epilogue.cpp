#include "ops/kernels/product/epilogue.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/kernels/product/tile.h"

namespace stillrun::kernels {
namespace {

struct Bounds {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

std::optional<Bounds> as_clamp(const Activation& activation) {
  const std::string_view op = activation.op->name;
  const auto& constants = activation.constants;
  if (op == "relu") {
    return Bounds{.low = 0};
  }
  if (op == "relu6") {
    return Bounds{0, 6};
  }
  if (op == "clamp" || op == "hardtanh") {
    return Bounds{constants[0], constants[1]};
  }
  if (op == "clamp_min") {
    return Bounds{.low = constants[0]};
  }
  if (op == "clamp_max") {
    return Bounds{.high = constants[0]};
  }
  return std::nullopt;
}

}  // namespace

Finish make_finish(const Epilogue& epilogue, Isa isa) {
  Finish finish{.alpha = epilogue.alpha, .beta = epilogue.beta, .gates = epilogue.gates};
  const Activation& activation = epilogue.activation;
  if (activation.op == nullptr) {
    return finish;
  }
  const std::optional<Bounds> bounds = as_clamp(activation);
  if (bounds && !std::isnan(bounds->low) && !std::isnan(bounds->high)) {
    finish.clamps = true;
    finish.low = bounds->low;
    finish.high = bounds->high;
  } else {
    finish.activation = loops_for<ElementwiseLoops>(isa).ops[activation.op->index].loop;
    finish.constant_count = activation.op->arity - 1;
    std::ranges::copy(activation.constants, finish.constants);
  }
  return finish;
}

}  // namespace stillrun::kernels
