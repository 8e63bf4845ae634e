#pragma once

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// Copies elements of 1, 2, 4, 8 or 16 bytes between two layouts of any rank that do not overlap. No size is 0.
struct Copy {
  Dims sizes;
  Dims in_strides, out_strides;
  int element_bytes = 0;
};

/// Looks up rows of a float32 table and reduces each bag of them to one output row; an empty bag gives zeros.
/// The inputs are the table, contiguous indices and, if `bag_size` is 0, the contiguous start of each bag.
/// Throws c10::IndexError for an index outside the table, and c10::Error for starts that do not rise from 0
/// to at most `indices`. The last bag ends at `indices`.
struct Gather {
  enum class Kind : uint8_t { Sum, Mean };

  Kind kind = Kind::Sum;
  int64_t rows = 0, width = 0, row_stride = 0;  ///< Of the table.
  int64_t indices = 0, bags = 0;
  int64_t bag_size = 1;  ///< A bag of one is an exact copy of its row.
  int64_t out_stride = 0;
  bool narrow_indices = false;  ///< Indices and starts are int32, not int64.

  /// If the table is packed, as the weight of a linear layer is. Each bag is then one row.
  std::optional<Encoding> panels;
};

KernelPtr make_kernel(const Copy& work, Target target);
KernelPtr make_kernel(const Gather& work, Target target);

}  // namespace stillrun::kernels
