#pragma once

#include <atomic>

#include "runtime/exec/frame.h"
#include "runtime/weights/store.h"

namespace stillrun {

/// The fallback: carries out instructions one at a time, on real values, from any number of threads.
class Interpreter {
 public:
  Interpreter(const Code& code, WeightStore& weights) : code_(code), weights_(weights), has_run_(code.end()) {}

  /// Gives the next position.
  Position run(Frame& frame, Position position);

 private:
  const Code& code_;
  WeightStore& weights_;
  std::vector<std::atomic<bool>> has_run_;  // If so, the instruction's weights are readable for good.
};

}  // namespace stillrun
