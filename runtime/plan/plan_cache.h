#pragma once

#include <c10/util/FunctionRef.h>

#include <list>
#include <mutex>

#include "runtime/plan/plan.h"
#include "stillrun/stats.h"

namespace stillrun {

/// The plans of one method, by the position at which they start. The least recently found go first.
class PlanCache {
 public:
  PlanCache(size_t max_per_segment, size_t max_bytes) : max_per_segment_(max_per_segment), max_bytes_(max_bytes) {}

  std::shared_ptr<const Plan> find(Position start, c10::function_ref<bool(const Plan&)> fits);
  void add(Position start, std::shared_ptr<const Plan> plan);
  void clear();

  /// Each plan that was ever added counts as a miss.
  void add_to(Stats& stats) const;

 private:
  struct Entry {
    Position start;
    std::shared_ptr<const Plan> plan;
  };
  using Entries = std::list<Entry>;

  void evict(Entries::iterator entry);

  size_t max_per_segment_, max_bytes_;
  mutable std::mutex mutex_;
  Entries entries_;  // Both oldest first.
  std::unordered_map<Position, std::vector<Entries::iterator>> segments_;
  size_t bytes_ = 0;
  uint64_t added_ = 0;
};

}  // namespace stillrun
