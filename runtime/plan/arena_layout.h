#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace stillrun {

constexpr size_t kAlignment = 64;
constexpr size_t kMaxArenaBytes = size_t{1} << 40;

constexpr size_t aligned(size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

/// A block of bytes that is in use from node `first` to node `last`, inclusive.
struct Lifetime {
  size_t bytes = 0;
  uint32_t first = 0, last = 0;
};

struct ArenaLayout {
  std::vector<size_t> offsets;  ///< Of each block.
  size_t bytes = 0;
};

/// Places the largest block first, each in the tightest gap left by blocks that are live at the same time.
/// Throws if the arena would exceed `kMaxArenaBytes`.
ArenaLayout pack(std::span<const Lifetime> blocks);

/// The largest sum of the aligned sizes of blocks that are live at one node.
size_t live_bytes(std::span<const Lifetime> blocks);

/// Throws unless each block is aligned, inside the arena, and apart from all that are live with it.
/// It shares no code with `pack`.
void verify(std::span<const Lifetime> blocks, const ArenaLayout& layout);

}  // namespace stillrun
