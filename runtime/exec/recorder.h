#pragma once

#include <span>
#include <unordered_map>

#include "runtime/plan/plan.h"
#include "runtime/support/private_generator.h"
#include "stillrun/report.h"

namespace stillrun {

/// Writes the report of some calls as they run. A plan or a fallback that runs again adds its time to the same steps.
class Recorder {
 public:
  explicit Recorder(const Code& code) : code_(code) {}

  /// For a plan that is about to run: a step for each node. They stay valid until the next call.
  std::span<Report::Step> steps_of(const std::shared_ptr<const Plan>& plan);

  /// For an instruction that is about to be interpreted, given its inputs. Null unless it works on tensors.
  Report::Step* fallback_of(Position position, std::string_view reason, const c10::IValue* registers);

  /// Keeps that instruction from the caller's random numbers, if it may draw any.
  std::optional<PrivateGenerator> generator_for(Position position) const;

  /// The times become the mean of so many calls. With 0, they are left out.
  Report finish(int64_t timed_calls);

 private:
  void add_nodes(const Plan& plan);

  const Code& code_;
  Report report_;
  at::Generator generator_ = PrivateGenerator::copy_of_default();
  std::unordered_map<std::shared_ptr<const Plan>, size_t> first_steps_;
  std::unordered_map<Position, size_t> fallbacks_;
};

}  // namespace stillrun
