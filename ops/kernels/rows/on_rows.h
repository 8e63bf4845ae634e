#pragma once

#include <utility>

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// Runs a kernel on the rows of a list from `ListRows`, or on all the others. The list is one more input, after the
/// step's own. A kernel that `skips_rows` is given the list. Any other comes with pieces, which are kernels on one
/// thread for some neighbouring rows, or else it runs whole.
struct OnRows {
  struct Piece {
    int64_t rows;
    KernelPtr kernel;
  };

  /// The bytes from one text to the next, and from one of its rows to the next.
  struct Strides {
    int64_t text = 0, row = 0;
  };

  KernelPtr whole;
  size_t inputs = 0;  ///< Before the list.
  int64_t texts = 0, length = 0;
  bool takes_the_dead = false;

  std::vector<Piece> pieces;     ///< From the largest down to one row.
  std::vector<Strides> strides;  ///< Of the inputs and then the outputs, for the pieces.
  double cycles = 0;             ///< Of the whole.
};

/// Calls `body(begin, end)` for each range of neighbours in a list.
template <class Body>
void for_each_range(std::span<const int32_t> rows, const Body& body) {
  for (size_t first = 0, next = 0; first < rows.size(); first = next) {
    while (next < rows.size() && std::cmp_equal(rows[next] - rows[first], next - first)) {
      ++next;
    }
    body(rows[first], rows[next - 1] + 1);
  }
}

/// The most inputs and outputs that it takes.
constexpr size_t kMostRowOperands = 16;

KernelPtr make_kernel(OnRows work, Target target);

}  // namespace stillrun::kernels
