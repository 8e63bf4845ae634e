#pragma once

#include "ops/kernels/kernel.h"

namespace stillrun::kernels {

/// Moves elements between a table, at positions that indices give, and a dense operand of `sizes`, none of which is 0.
/// The inputs are the table, the dense operand unless that is read, and the indices. A read's output is the dense
/// operand. A write's is the new table, which may be the very same elements as the old: it is written only once all
/// the indices have been checked, and in their order.
struct Indexing {
  enum class Mode : uint8_t { Read, Write, Add };  ///< Only float32 can be added.

  struct Index {
    Dims strides;            ///< Over `sizes`.
    bool is_narrow = false;  ///< int32, not int64.
    int64_t axis = 0;        ///< Of the table.
  };

  /// How PyTorch's operators treat an index.
  enum class Convention : uint8_t {
    Python,  ///< A negative one counts from the end, and one out of range is a c10::IndexError.
    Select,  ///< A negative one is out of range.
    Gather,  ///< Likewise, but the error is a plain c10::Error.
  };

  Mode mode = Mode::Read;
  Convention convention = Convention::Python;
  int element_bytes = 0;
  Dims sizes, dense_strides;
  Dims table_axes;  ///< The axis of the table that each of `sizes` runs along, or -1.
  Dims table_sizes, table_strides, new_table_strides;
  c10::SmallVector<Index, 2> indices;
};

KernelPtr make_kernel(const Indexing& work, Target target);

}  // namespace stillrun::kernels
