#pragma once

#include <chrono>
#include <ctime>

namespace stillrun {

/// Lets the caller stop a long call between two steps.
class Interrupts {
 public:
  /// It throws to stop the call.
  using Check = void (*)();

  /// With no check, nothing stops the call.
  explicit Interrupts(Check check = nullptr) : check_(check) {}

  void poll() {
    if (!check_) {
      return;
    }
    timespec clock{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &clock);  // A few nanoseconds.
    const auto now = std::chrono::seconds(clock.tv_sec) + std::chrono::nanoseconds(clock.tv_nsec);
    if (due_.count() == 0) {
      due_ = now + kInterval;
    } else if (now >= due_) {
      due_ = now + kInterval;
      has_fired_ = true;
      check_();
      has_fired_ = false;
    }
  }

  /// Whether the check has thrown.
  bool has_fired() const { return has_fired_; }

 private:
  /// Python's check may wait 5 ms for the GIL.
  static constexpr std::chrono::milliseconds kInterval{100};

  Check check_;
  bool has_fired_ = false;
  std::chrono::nanoseconds due_{0};
};

}  // namespace stillrun
