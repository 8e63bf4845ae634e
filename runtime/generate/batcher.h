#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <thread>

#include "runtime/generate/channel.h"
#include "runtime/generate/scheduler.h"
#include "runtime/generate/spec.h"

namespace stillrun {

/// Takes requests from any thread, and runs the scheduler's rounds on a thread of its own.
class Batcher {
 public:
  /// What it drives. Both run on its thread alone.
  struct Backend {
    std::function<void(const SlotEdit&)> edit;
    std::function<at::Tensor(const Feed&)> logits;  ///< In float32, a row for each of the feed's.
  };

  /// `context` is the spec's, or less if the limits have no room for that.
  Batcher(DecoderSpec spec, const Scheduler::Limits& limits, int64_t context, Backend backend);
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher() { close(); }

  std::shared_ptr<Channel> submit(Request request);
  int64_t context() const { return context_; }
  GeneratorStats stats() const;
  void close();

 private:
  struct Task {
    std::shared_ptr<Channel> channel;
    Sampler sampler;
    std::vector<int64_t> prompt, stop_tokens;
    int64_t remaining;
  };

  /// What threads share. A forked child leaves it alone, since its thread is not there.
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Task> arrivals;
    GeneratorStats stats;
    bool is_closed = false;
    std::once_flag joined;
    std::thread thread;
  };

  Task task_for(Request request) const;
  void check_process() const;
  void work();
  bool take_arrivals();
  void run(const Feed& feed);
  void advance(SequenceId id, std::span<float> logits);
  void fail(SequenceId id);
  void publish();

  const DecoderSpec spec_;
  const int64_t context_;
  const int process_;

  // These belong to its thread.
  Backend backend_;
  Scheduler scheduler_;
  std::map<SequenceId, Task> tasks_;
  SequenceId last_id_ = 0;
  GeneratorStats counts_;

  std::unique_ptr<Shared> shared_ = std::make_unique<Shared>();
};

}  // namespace stillrun
