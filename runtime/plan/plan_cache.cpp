#include "runtime/plan/plan_cache.h"

namespace stillrun {

std::shared_ptr<const Plan> PlanCache::find(Position start, c10::function_ref<bool(const Plan&)> fits) {
  const std::scoped_lock lock(mutex_);
  std::vector<Entries::iterator>& segment = segments_[start];
  const auto found = std::find_if(segment.rbegin(), segment.rend(), [&](auto entry) { return fits(*entry->plan); });
  if (found == segment.rend()) {
    return nullptr;
  }
  std::rotate(segment.rbegin(), found, found + 1);
  entries_.splice(entries_.end(), entries_, segment.back());
  return segment.back()->plan;
}

void PlanCache::add(Position start, std::shared_ptr<const Plan> plan) {
  const std::scoped_lock lock(mutex_);
  ++added_;
  if (plan->bytes > max_bytes_) {
    return;
  }
  bytes_ += plan->bytes;
  std::vector<Entries::iterator>& segment = segments_[start];
  segment.push_back(entries_.insert(entries_.end(), {start, std::move(plan)}));
  if (segment.size() > max_per_segment_) {
    evict(segment.front());
  }
  while (bytes_ > max_bytes_) {
    evict(entries_.begin());
  }
}

void PlanCache::clear() {
  Entries dropped;  // Freed at the end, under no lock.
  const std::scoped_lock lock(mutex_);
  dropped.swap(entries_);
  segments_.clear();
  bytes_ = 0;
}

void PlanCache::add_to(Stats& stats) const {
  const std::scoped_lock lock(mutex_);
  stats.plan_misses += added_;
  stats.plans += entries_.size();
  stats.plan_bytes += bytes_;
}

void PlanCache::evict(Entries::iterator entry) {
  bytes_ -= entry->plan->bytes;
  std::erase(segments_[entry->start], entry);
  entries_.erase(entry);
}

}  // namespace stillrun
