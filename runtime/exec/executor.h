#pragma once

#include "runtime/exec/frame.h"
#include "runtime/options.h"
#include "runtime/plan/plan_cache.h"
#include "runtime/plan/weights.h"
#include "runtime/report.h"

namespace stillrun {

class Recorder;

/// Runs one method, from any number of threads: a plan, then the instruction at which it was cut, and so on.
class Executor {
 public:
  Executor(Code code, const Options& options, std::shared_ptr<Weights> weights)
      : code_(std::move(code)), options_(options), weights_(std::move(weights)) {}

  /// Both move from the arguments.
  c10::IValue run(std::span<c10::IValue> arguments) { return run(arguments, nullptr); }
  Report explain(std::span<c10::IValue> arguments);

 private:
  c10::IValue run(std::span<c10::IValue> arguments, Recorder* recorder);
  Frame::Binding& find_plan(Frame& frame, Position start);

  /// Carries out one instruction on real values, and gives the next position.
  Position interpret(Frame& frame, Position position) const;

  std::unique_ptr<Frame> take_frame();
  void return_frame(std::unique_ptr<Frame> frame);

  Code code_;
  Options options_;
  std::shared_ptr<Weights> weights_;
  PlanCache plans_;
  std::mutex pool_mutex_;
  std::vector<std::unique_ptr<Frame>> pool_;
};

}  // namespace stillrun
