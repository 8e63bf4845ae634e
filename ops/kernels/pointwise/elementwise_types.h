#pragma once

#include <cstdint>

namespace stillrun::kernels {

constexpr int kMaxArity = 4;

/// The dtype rule of an elementwise operator. All arithmetic is float32, and a bool is 0 or 1.
enum class Typing : uint8_t {
  Same,     ///< The result has the promoted dtype of the operands, as in `add`.
  Float,    ///< Integers and bools are lifted to the default dtype, as in `exp`.
  Compare,  ///< Compares in the promoted dtype and gives a bool.
  Logical,  ///< Takes bools and gives a bool.
};

/// Inputs may be of any of these and are converted to float32. Outputs are Float, a half, or Bool (nonzero is true).
enum class Element : uint8_t { Float, Double, Int64, Int32, Int16, Int8, UInt8, Bool, BFloat16, Float16 };

}  // namespace stillrun::kernels
