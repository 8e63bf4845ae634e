#include "runtime/exec/arena.h"

#include <algorithm>

#include "runtime/support/pages.h"

namespace stillrun {
namespace {

constexpr std::byte kPoison{0xFF};
constexpr std::byte kGuard{0xA5};

}  // namespace

void Arena::grow(size_t bytes) {
  memory_.clear();
  capacity_ = 0;
  memory_ = allocate_pages(bytes);
  capacity_ = bytes;
}

void open_blocks(std::byte* arena, std::span<const Lifetime> blocks, const ArenaLayout& layout, uint32_t node) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (blocks[i].first == node) {
      std::fill_n(std::fill_n(arena + layout.offsets[i], blocks[i].bytes - kAlignment, kPoison), kAlignment, kGuard);
    }
  }
}

void close_blocks(std::byte* arena, std::span<const Lifetime> blocks, const ArenaLayout& layout, uint32_t node) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    const std::span block(arena + layout.offsets[i], blocks[i].bytes);
    if (blocks[i].first <= node && node <= blocks[i].last) {
      TORCH_CHECK(std::ranges::count(block.last(kAlignment), kGuard) == kAlignment, "stillrun: step ", node,
                  " wrote past the end of a value in the arena");
    }
    if (blocks[i].last == node) {
      std::ranges::fill(block, kPoison);
    }
  }
}

}  // namespace stillrun
