#pragma once

#include <span>
#include <unordered_map>

#include "runtime/plan/plan.h"
#include "stillrun/report.h"

namespace stillrun {

/// Writes the report of some calls as they run. A plan or a fallback that runs again adds its time to the same steps.
class Recorder {
 public:
  explicit Recorder(const Code& code) : code_(code) {}

  /// For a plan that is about to run: a step for each node. They stay valid until the next call.
  std::span<Report::Step> steps_of(const std::shared_ptr<const Plan>& plan);

  /// For the instruction at which the plan ends, given its inputs. Null unless it works on tensors.
  Report::Step* fallback_of(const Plan& plan, const c10::IValue* registers);

  bool saw_fallback() const { return !fallbacks_.empty(); }

  /// The times become the mean of so many calls. With 0, they are left out.
  Report finish(int64_t timed_calls);

 private:
  void add_nodes(const Plan& plan);

  const Code& code_;
  Report report_;
  std::unordered_map<std::shared_ptr<const Plan>, size_t> first_steps_;
  std::unordered_map<Position, size_t> fallbacks_;
};

}  // namespace stillrun
