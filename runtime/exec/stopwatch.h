#pragma once

#include <chrono>

#include "stillrun/report.h"

namespace stillrun {

/// Adds the time for which it lives to a step, if there is one.
class Stopwatch {
 public:
  explicit Stopwatch(Report::Step* step) : step_(step), start_(step ? Clock::now() : Clock::time_point()) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  ~Stopwatch() {
    if (step_) {
      step_->microseconds += std::chrono::duration<double, std::micro>(Clock::now() - start_).count();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  Report::Step* step_;
  Clock::time_point start_;
};

}  // namespace stillrun
