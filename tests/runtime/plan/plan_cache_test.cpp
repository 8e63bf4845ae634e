#include "runtime/plan/plan_cache.h"

#include <gtest/gtest.h>

namespace stillrun {
namespace {

/// Adds a plan that is told apart by its end.
void add(PlanCache& cache, Position start, Position end, size_t bytes = 0) {
  auto plan = std::make_shared<Plan>();
  plan->end = end;
  plan->bytes = bytes;
  cache.add(start, plan);
}

bool holds(PlanCache& cache, Position start, Position end) {
  return cache.find(start, [&](const Plan& plan) { return plan.end == end; }) != nullptr;
}

TEST(PlanCache, DropsTheLeastRecentlyFoundPlanOfAFullSegment) {
  PlanCache cache(2, 100);
  add(cache, 0, 1);
  add(cache, 0, 2);
  EXPECT_TRUE(holds(cache, 0, 1));
  add(cache, 0, 3);
  EXPECT_TRUE(holds(cache, 0, 1));
  EXPECT_FALSE(holds(cache, 0, 2));
}

TEST(PlanCache, BoundsTheBytesOfAllSegmentsTogether) {
  PlanCache cache(2, 100);
  add(cache, 0, 1, 60);
  add(cache, 5, 6, 60);
  EXPECT_FALSE(holds(cache, 0, 1));
  EXPECT_TRUE(holds(cache, 5, 6));
}

}  // namespace
}  // namespace stillrun
