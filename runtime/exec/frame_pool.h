#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "runtime/exec/frame.h"
#include "stillrun/stats.h"

namespace stillrun {

/// The idle frames of one method. They belong to no thread, so there are never more than calls have overlapped.
///
/// Each thread has a shard that it tries first. In a steady state threads then share no cache line, and each gets
/// back the arena that is in its own core's cache.
class FramePool {
 public:
  FramePool(const Code& code, size_t max_idle_bytes) : code_(code), max_idle_bytes_(max_idle_bytes) {}

  std::unique_ptr<Frame> take();

  /// Adds to the counts that `add_to` reports.
  void put_back(std::unique_ptr<Frame> frame, uint64_t calls, uint64_t plan_hits);

  /// Frees the idle frames.
  void clear();

  void add_to(Stats& stats) const;

 private:
  static constexpr size_t kShards = 64;

  struct alignas(128) Shard {  // Some processors fetch cache lines in pairs.
    mutable std::mutex mutex;
    std::vector<std::unique_ptr<Frame>> frames;
    uint64_t calls = 0, plan_hits = 0;
  };

  static size_t own_shard();

  /// Frees idle frames until the arenas of the rest are within `limit`. With none, it frees all.
  void shrink(std::optional<size_t> limit);

  const Code& code_;
  size_t max_idle_bytes_;
  std::atomic<size_t> arena_bytes_ = 0;  // Idle or not. It is written only when an arena changes size.
  std::array<Shard, kShards> shards_;
};

}  // namespace stillrun
