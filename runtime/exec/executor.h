#pragma once

#include "runtime/exec/frame_pool.h"
#include "runtime/exec/interpreter.h"
#include "runtime/plan/plan_cache.h"
#include "stillrun/options.h"

namespace stillrun {

class Recorder;

/// Runs one method, from any number of threads: a plan, then the instruction at which it was cut, and so on.
class Executor {
 public:
  Executor(Code code, const Options& options, std::shared_ptr<WeightStore> weights, bool makes_plans)
      : code_(std::move(code)),
        options_(options),
        makes_plans_(makes_plans),
        weights_(std::move(weights)),
        interpreter_(code_, *weights_),
        plans_(options.max_plans, options.max_plan_bytes),
        frames_(code_, options.max_idle_arena_bytes) {}

  const Code& code() const { return code_; }

  /// It moves from the arguments. A call with a recorder counts neither as a call nor as a hit.
  c10::IValue run(std::span<c10::IValue> arguments, Interrupts& interrupts, Recorder* recorder = nullptr);

  void add_to(Stats& stats) const;

  /// Frees the plans and the idle frames.
  void trim();

 private:
  /// One call, while it runs.
  struct Call {
    Frame& frame;
    Interrupts& interrupts;
    Recorder* recorder;
    uint64_t plan_hits = 0;
  };

  /// Each gives the next position.
  Position run_segment(Call& call, Position start);
  Position interpret_trip(Call& call, Position start);
  Position interpret(Call& call, Position position, std::string_view reason);

  void find_plan(Call& call, Position start, Frame::Binding& binding);

  Code code_;
  Options options_;
  bool makes_plans_;
  std::shared_ptr<WeightStore> weights_;
  Interpreter interpreter_;
  PlanCache plans_;
  FramePool frames_;
};

}  // namespace stillrun
