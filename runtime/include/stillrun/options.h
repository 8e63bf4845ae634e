#pragma once

#include <cstddef>
#include <cstdint>

namespace stillrun {

/// Who computes matrix products.
enum class Linear : uint8_t {
  Auto,  ///< Our own kernels at the sizes where they are faster, and ATen's BLAS at the rest.
  Blas,  ///< ATen's BLAS always.
};

/// Of the weights of products, convolutions and embeddings. Float32 leaves them as they are.
enum class Precision : uint8_t { Float32, BFloat16, Int8, Int4 };

/// Each limit holds for each method of a model.
struct Options {
  Linear linear = Linear::Auto;
  bool debug = false;  ///< Poisons dead arena bytes and checks guards between values. Slow.

  size_t max_plans = 128;  ///< For each segment. A call with a new signature is compared with each of them.
  size_t max_plan_bytes = size_t{256} << 20;
  size_t max_idle_arena_bytes = size_t{256} << 20;  ///< Of the arenas kept between calls.

  bool winograd = true;  ///< Lets 3x3 convolutions take Winograd's method, which is faster and rounds differently.

  /// It changes the answers. Weights that have been rounded keep their precision, whatever the options of `load`.
  Precision precision = Precision::Float32;
};

}  // namespace stillrun
