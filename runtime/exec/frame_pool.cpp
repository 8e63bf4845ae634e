#include "runtime/exec/frame_pool.h"

namespace stillrun {

size_t FramePool::own_shelf() {
  static std::atomic<size_t> threads = 0;
  thread_local const size_t index = threads++ % kShelves;
  return index;
}

std::unique_ptr<Frame> FramePool::take() {
  for (size_t i = 0, first = own_shelf(); i < kShelves; ++i) {
    Shelf& shelf = shelves_[(first + i) % kShelves];
    if (const std::scoped_lock lock(shelf.mutex); !shelf.frames.empty()) {
      std::unique_ptr<Frame> frame = std::move(shelf.frames.back());
      shelf.frames.pop_back();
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
    Shelf& shelf = shelves_[own_shelf()];
    const std::scoped_lock lock(shelf.mutex);
    shelf.frames.push_back(std::move(frame));
    shelf.calls += calls;
    shelf.plan_hits += plan_hits;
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
  for (Shelf& shelf : shelves_) {
    const std::scoped_lock lock(shelf.mutex);
    for (std::unique_ptr<Frame>& frame : shelf.frames) {
      if (limit && frame->counted_bytes <= *limit) {
        *limit -= frame->counted_bytes;
      } else {
        arena_bytes_ -= frame->counted_bytes;
        surplus.push_back(std::move(frame));
      }
    }
    std::erase(shelf.frames, nullptr);
  }
}

void FramePool::add_to(Stats& stats) const {
  stats.arena_bytes += arena_bytes_;
  for (const Shelf& shelf : shelves_) {
    const std::scoped_lock lock(shelf.mutex);
    stats.calls += shelf.calls;
    stats.plan_hits += shelf.plan_hits;
  }
}

}  // namespace stillrun
