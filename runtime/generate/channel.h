#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>

#include "stillrun/generator.h"

namespace stillrun {

/// Carries the tokens of one request from the thread that makes them to those that take them.
class Channel {
 public:
  /// Its last token comes with the reason to finish. After that, or after `cancel`, this does nothing.
  void put(int64_t token, int64_t cached_tokens, Finish finish);
  void fail(std::exception_ptr error);
  void cancel();

  /// Whether more tokens are wanted.
  bool is_open() const;

  /// These are as in `Stream`.
  std::optional<int64_t> next();
  bool wait_for(std::chrono::milliseconds time);
  Finish finish() const;
  int64_t cached_tokens() const;

 private:
  bool is_ready() const { return !tokens_.empty() || finish_ != Finish::Running; }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<int64_t> tokens_;
  Finish finish_ = Finish::Running;
  std::exception_ptr error_;
  int64_t cached_tokens_ = 0;
};

}  // namespace stillrun
