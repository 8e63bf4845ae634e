#include "runtime/exec/frame_pool.h"

namespace stillrun {

size_t FramePool::own_shard() {
  static std::atomic<size_t> threads = 0;
  thread_local const size_t index = threads++ % kShards;
  return index;
}

std::unique_ptr<Frame> FramePool::take() {
  for (size_t i = 0, first = own_shard(); i < kShards; ++i) {
    Shard& shard = shards_[(first + i) % kShards];
    if (const std::scoped_lock lock(shard.mutex); !shard.frames.empty()) {
      std::unique_ptr<Frame> frame = std::move(shard.frames.back());
      shard.frames.pop_back();
      return frame;
    }
  }
  return std::make_unique<Frame>(code_);
}

void FramePool::put_back(std::unique_ptr<Frame> frame, uint64_t calls, uint64_t plan_hits) {
  frame->clear();
  if (const size_t bytes = frame->arena_bytes(); bytes != frame->counted_bytes) {
    arena_bytes_ += bytes - std::exchange(frame->counted_bytes, bytes);
  }
  {
    Shard& shard = shards_[own_shard()];
    const std::scoped_lock lock(shard.mutex);
    shard.frames.push_back(std::move(frame));
    shard.calls += calls;
    shard.plan_hits += plan_hits;
  }
  if (arena_bytes_ > max_idle_bytes_) {
    shrink(max_idle_bytes_);
  }
}

void FramePool::clear() {
  shrink(std::nullopt);
}

void FramePool::shrink(std::optional<size_t> limit) {
  std::vector<std::unique_ptr<Frame>> surplus;  // Freed at the end, under no lock.
  for (Shard& shard : shards_) {
    const std::scoped_lock lock(shard.mutex);
    for (std::unique_ptr<Frame>& frame : shard.frames) {
      if (limit && frame->counted_bytes <= *limit) {
        *limit -= frame->counted_bytes;
      } else {
        arena_bytes_ -= frame->counted_bytes;
        surplus.push_back(std::move(frame));
      }
    }
    std::erase(shard.frames, nullptr);
  }
}

void FramePool::add_to(Stats& stats) const {
  stats.arena_bytes += arena_bytes_;
  for (const Shard& shard : shards_) {
    const std::scoped_lock lock(shard.mutex);
    stats.calls += shard.calls;
    stats.plan_hits += shard.plan_hits;
  }
}

}  // namespace stillrun
