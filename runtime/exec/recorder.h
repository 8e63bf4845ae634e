#pragma once

#include <unordered_set>

#include "runtime/plan/plan.h"
#include "stillrun/report.h"

namespace stillrun {

/// Writes the report of a call as it runs.
class Recorder {
 public:
  /// Notes a plan that has just run, and the instruction at which it ends.
  void add(const std::shared_ptr<const Plan>& plan, const Code& code, const c10::IValue* registers);

  Report take() { return std::move(report_); }

 private:
  void add_nodes(const Plan& plan);

  Report report_;
  std::unordered_set<std::shared_ptr<const Plan>> plans_;
  std::unordered_set<Position> cuts_;
};

}  // namespace stillrun
