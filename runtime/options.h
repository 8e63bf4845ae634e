#pragma once

#include <cstdint>
#include <string_view>

namespace stillrun {

/// Who computes matrix products.
enum class Linear : uint8_t {
  Auto,  ///< Our own kernels at the sizes where they are faster, and ATen's BLAS at the rest.
  Blas,  ///< ATen's BLAS always.
};

/// Reads "auto" or "blas".
Linear parse_linear(std::string_view name);

struct Options {
  Linear linear = Linear::Auto;
  bool debug = false;  ///< Poisons dead arena bytes and checks guards between values. Slow.
};

}  // namespace stillrun
