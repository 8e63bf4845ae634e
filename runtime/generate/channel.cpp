#include "runtime/generate/channel.h"

namespace stillrun {

void Channel::put(int64_t token, int64_t cached_tokens, Finish finish) {
  if (const std::lock_guard lock(mutex_); finish_ == Finish::Running) {
    tokens_.push_back(token);
    cached_tokens_ = cached_tokens;
    finish_ = finish;
  }
  changed_.notify_all();
}

void Channel::fail(std::exception_ptr error) {
  if (const std::lock_guard lock(mutex_); finish_ == Finish::Running) {
    error_ = std::move(error);
    finish_ = Finish::Failed;
  }
  changed_.notify_all();
}

void Channel::cancel() {
  if (const std::lock_guard lock(mutex_); finish_ == Finish::Running || !tokens_.empty()) {
    tokens_.clear();
    finish_ = Finish::Cancelled;
  }
  changed_.notify_all();
}

bool Channel::is_open() const {
  const std::lock_guard lock(mutex_);
  return finish_ == Finish::Running;
}

std::optional<int64_t> Channel::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_ready(); });
  if (tokens_.empty() && finish_ == Finish::Failed) {
    std::rethrow_exception(error_);
  }
  if (tokens_.empty()) {
    return std::nullopt;
  }
  const int64_t token = tokens_.front();
  tokens_.pop_front();
  return token;
}

bool Channel::wait_for(std::chrono::milliseconds time) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, time, [&] { return is_ready(); });
}

Finish Channel::finish() const {
  const std::lock_guard lock(mutex_);
  return tokens_.empty() ? finish_ : Finish::Running;
}

int64_t Channel::cached_tokens() const {
  const std::lock_guard lock(mutex_);
  return cached_tokens_;
}

}  // namespace stillrun
