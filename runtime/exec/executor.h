#pragma once

#include "runtime/exec/frame_pool.h"
#include "runtime/plan/plan_cache.h"
#include "runtime/plan/weights.h"
#include "stillrun/options.h"

namespace stillrun {

class Recorder;

/// Runs one method, from any number of threads: a plan, then the instruction at which it was cut, and so on.
class Executor {
 public:
  Executor(Code code, const Options& options, std::shared_ptr<Weights> weights)
      : code_(std::move(code)),
        options_(options),
        weights_(std::move(weights)),
        plans_(options.max_plans, options.max_plan_bytes),
        frames_(code_, options.max_idle_arena_bytes) {}

  const Code& code() const { return code_; }

  /// It moves from the arguments. A call with a recorder counts neither as a call nor as a hit.
  c10::IValue run(std::span<c10::IValue> arguments, Recorder* recorder = nullptr);

  void add_to(Stats& stats) const;

  /// Frees the plans and the idle frames.
  void trim();

 private:
  Frame::Binding& find_plan(Frame& frame, Position start, uint64_t& hits);

  /// Carries out one instruction on real values, and gives the next position.
  Position interpret(Frame& frame, Position position) const;

  Code code_;
  Options options_;
  std::shared_ptr<Weights> weights_;
  PlanCache plans_;
  FramePool frames_;
};

}  // namespace stillrun
