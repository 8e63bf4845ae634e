#pragma once

#include <c10/core/Allocator.h>

#include "runtime/plan/arena_layout.h"

namespace stillrun {

/// One aligned block of memory, on which any layout can be realised.
class Arena {
 public:
  /// Grows to hold the layout, and gives its start. Growing loses the contents.
  std::byte* realize(const ArenaLayout& layout) {
    if (layout.bytes > capacity_) {
      grow(layout.bytes);
    }
    return static_cast<std::byte*>(memory_.get());
  }

  size_t capacity() const { return capacity_; }

 private:
  void grow(size_t bytes);

  c10::DataPtr memory_;
  size_t capacity_ = 0;
};

/// The debug mode's checks around one node. Each block ends with a guard of `kAlignment` bytes.
/// `open_blocks` poisons those that start their life, and `close_blocks` throws if a live one's guard was written,
/// and poisons those that die. Poison reads as NaN.
void open_blocks(std::byte* arena, std::span<const Lifetime> blocks, const ArenaLayout& layout, uint32_t node);
void close_blocks(std::byte* arena, std::span<const Lifetime> blocks, const ArenaLayout& layout, uint32_t node);

}  // namespace stillrun
