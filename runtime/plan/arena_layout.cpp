#include "runtime/plan/arena_layout.h"

#include <c10/util/Exception.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <map>
#include <numeric>

namespace stillrun {
namespace {

template <class Key>
std::vector<uint32_t> sorted_indices(size_t count, const Key& key) {
  std::vector<uint32_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::sort(indices, {}, [&](uint32_t i) { return std::pair(key(i), i); });
  return indices;
}

void check_size(size_t bytes) {
  TORCH_CHECK(bytes <= kMaxArenaBytes, "stillrun: this call needs an arena of at least ", bytes,
              " bytes, but the limit is ", kMaxArenaBytes, ". Use smaller inputs");
}

}  // namespace

ArenaLayout pack(std::span<const Lifetime> blocks) {
  // Largest first, so each block need only know the larger ones that it meets.
  const auto by_size = sorted_indices(blocks.size(), [&](uint32_t i) { return ~blocks[i].bytes; });
  const auto by_start = sorted_indices(blocks.size(), [&](uint32_t i) { return blocks[i].first; });
  std::vector<c10::SmallVector<uint32_t, 8>> placed_before(blocks.size());
  for (auto a = by_start.begin(); a != by_start.end(); ++a) {
    for (auto b = a + 1; b != by_start.end() && blocks[*b].first <= blocks[*a].last; ++b) {
      const bool a_first = std::pair(~blocks[*a].bytes, *a) < std::pair(~blocks[*b].bytes, *b);
      placed_before[a_first ? *b : *a].push_back(a_first ? *a : *b);
    }
  }

  ArenaLayout layout{std::vector<size_t>(blocks.size())};
  for (const uint32_t block : by_size) {
    check_size(blocks[block].bytes);
    const size_t bytes = aligned(blocks[block].bytes);
    std::ranges::sort(placed_before[block], {}, [&](uint32_t i) { return layout.offsets[i]; });
    size_t free_from = 0;
    size_t tightest = SIZE_MAX;
    for (const uint32_t other : placed_before[block]) {
      const size_t start = layout.offsets[other];
      if (start >= free_from + bytes && start - free_from < tightest) {
        tightest = start - free_from;
        layout.offsets[block] = free_from;
      }
      free_from = std::max(free_from, start + aligned(blocks[other].bytes));
    }
    if (tightest == SIZE_MAX) {
      layout.offsets[block] = free_from;
    }
    layout.bytes = std::max(layout.bytes, layout.offsets[block] + bytes);
    check_size(layout.bytes);
  }
  return layout;
}

size_t live_bytes(std::span<const Lifetime> blocks) {
  std::vector<int64_t> changes;
  for (const Lifetime& block : blocks) {
    changes.resize(std::max<size_t>(changes.size(), block.last + 2));
    changes[block.first] += static_cast<int64_t>(aligned(block.bytes));
    changes[block.last + 1] -= static_cast<int64_t>(aligned(block.bytes));
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes.empty() ? 0 : std::ranges::max(changes);
}

void verify(std::span<const Lifetime> blocks, const ArenaLayout& layout) {
  TORCH_CHECK(layout.offsets.size() == blocks.size(), "stillrun: the layout has the wrong number of blocks");
  struct Event {
    uint32_t node;
    bool ends;
    size_t block;
    auto operator<=>(const Event&) const = default;
  };
  std::vector<Event> events;
  for (size_t i = 0; i < blocks.size(); ++i) {
    TORCH_CHECK(layout.offsets[i] % kAlignment == 0, "stillrun: block ", i, " is not aligned");
    TORCH_CHECK(layout.offsets[i] + blocks[i].bytes <= layout.bytes, "stillrun: block ", i, " is outside the arena");
    if (blocks[i].bytes > 0) {
      events.insert(events.end(), {{blocks[i].first, false, i}, {blocks[i].last, true, i}});
    }
  }
  std::ranges::sort(events);
  std::map<size_t, size_t> live;  // From the end of each block to its start.
  for (const Event& event : events) {
    const size_t start = layout.offsets[event.block];
    const size_t end = start + blocks[event.block].bytes;
    if (event.ends) {
      live.erase(end);
      continue;
    }
    const auto next = live.upper_bound(start);
    TORCH_CHECK(next == live.end() || next->second >= end, "stillrun: block ", event.block, " overlaps a live block");
    live.emplace(end, start);
  }
}

}  // namespace stillrun
