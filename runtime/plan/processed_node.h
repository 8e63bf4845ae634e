#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "ops/kernels/kernel.h"

namespace stillrun {

/// A place in a frame's value table.
using ValueIndex = uint16_t;

/// Throws rather than wrap.
inline ValueIndex to_value_index(size_t index) {
  TORCH_CHECK(index <= UINT16_MAX, "stillrun: a plan holds at most ", UINT16_MAX, " values, but this one needs ",
              index);
  return static_cast<ValueIndex>(index);
}

/// The inputs of a node in 12 bytes: a count, and either the indices or the bytes of a pointer to them.
class ProcessedNodeInputs {
 public:
  static constexpr size_t kInline = 5;

  ProcessedNodeInputs() = default;

  /// More than `kInline` indices are appended to `wide`, which must have the capacity, and outlive this.
  ProcessedNodeInputs(std::span<const ValueIndex> indices, std::vector<ValueIndex>& wide)
      : count_(to_value_index(indices.size())) {
    if (indices.size() <= kInline) {
      std::ranges::copy(indices, payload_.begin());
      return;
    }
    TORCH_CHECK(wide.capacity() - wide.size() >= indices.size(), "stillrun: no room was reserved for a node's inputs");
    const ValueIndex* first = wide.data() + wide.size();
    wide.insert(wide.end(), indices.begin(), indices.end());
    std::memcpy(payload_.data(), static_cast<const void*>(&first), sizeof(first));
  }

  std::span<const ValueIndex> indices() const {
    const ValueIndex* first = payload_.data();
    if (count_ > kInline) {
      // The payload is not aligned for a pointer.
      std::memcpy(static_cast<void*>(&first), payload_.data(), sizeof(first));
    }
    return {first, count_};
  }

 private:
  uint16_t count_ = 0;
  std::array<ValueIndex, kInline> payload_{};
};

/// One kernel call. Its outputs stand side by side in the value table, and its scratch memory comes next.
struct ProcessedNode {
  const kernels::Kernel* kernel = nullptr;  ///< With its parameters. Null at the two ends of a loop.
  ProcessedNodeInputs inputs;
  ValueIndex first_output = 0;
  uint16_t output_count = 0;

  /// `gathered` has room for the inputs.
  void run(void* const* values, void** gathered, at::Tensor* headers) const {
    std::ranges::transform(inputs.indices(), gathered, [&](ValueIndex index) { return values[index]; });
    kernel->run(
        {gathered, values + first_output, static_cast<std::byte*>(values[first_output + output_count]), headers});
  }
};

static_assert(sizeof(ProcessedNodeInputs) == 12);
static_assert(sizeof(ProcessedNode) == sizeof(void*) + 16);
static_assert(std::is_trivially_copyable_v<ProcessedNode>);

}  // namespace stillrun
