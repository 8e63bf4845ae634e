#include "runtime/generate/batcher.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include "runtime/support/modes.h"
#include "runtime/support/workers.h"

namespace stillrun {

Batcher::Batcher(DecoderSpec spec, const Scheduler::Limits& limits, int64_t context, Backend backend)
    : spec_(std::move(spec)), context_(context), process_(getpid()), backend_(std::move(backend)), scheduler_(limits) {
  end_workers();
  shared_->thread = std::thread(&Batcher::work, this);
}

Batcher::Task Batcher::task_for(Request request) const {
  const int64_t length = std::ssize(request.prompt), most = request.max_new_tokens.value_or(1);
  TORCH_CHECK_VALUE(length > 0, "stillrun: the prompt has no tokens");
  TORCH_CHECK_VALUE(most > 0, "stillrun: max_new_tokens must be at least 1, but is ", most);
  TORCH_CHECK_VALUE(most <= context_ - length, "stillrun: the prompt has ", length, " tokens and asks for ", most,
                    " more, but ", context_ < spec_.context ? "cache_bytes has room for " : "the model's context is ",
                    context_);
  std::vector<int64_t> stop_tokens = request.stop_tokens.value_or(spec_.stop_tokens);
  for (const int64_t token : request.prompt) {
    TORCH_CHECK_VALUE(token >= 0 && token < spec_.vocabulary, "stillrun: the prompt has the token ", token,
                      ", but the vocabulary is from 0 to ", spec_.vocabulary - 1);
  }
  const Sampling& usual = spec_.sampling;
  const Sampling sampling{request.temperature.value_or(usual.temperature), request.top_k.value_or(usual.top_k),
                          request.top_p.value_or(usual.top_p), request.min_p.value_or(usual.min_p),
                          request.repetition_penalty.value_or(usual.repetition_penalty)};
  return {std::make_shared<Channel>(),
          Sampler(sampling, request.seed ? *request.seed : std::random_device()(), request.prompt),
          std::move(request.prompt), std::move(stop_tokens), request.max_new_tokens.value_or(context_ - length)};
}

void Batcher::check_process() const {
  TORCH_CHECK(getpid() == process_, "stillrun: a generator does not work after a fork. Load it in the child");
}

std::shared_ptr<Channel> Batcher::submit(Request request) {
  check_process();
  Task task = task_for(std::move(request));
  const std::lock_guard lock(shared_->mutex);
  TORCH_CHECK(!shared_->is_closed, "stillrun: the generator has been closed");
  shared_->changed.notify_one();
  return shared_->arrivals.emplace_back(std::move(task)).channel;
}

GeneratorStats Batcher::stats() const {
  check_process();
  const std::lock_guard lock(shared_->mutex);
  GeneratorStats stats = shared_->stats;
  stats.waiting += std::ssize(shared_->arrivals);
  return stats;
}

void Batcher::close() {
  if (getpid() != process_) {
    std::ignore = shared_.release();
    return;
  }
  std::call_once(shared_->joined, [&] {
    std::unique_lock lock(shared_->mutex);
    shared_->is_closed = true;
    lock.unlock();
    shared_->changed.notify_one();
    shared_->thread.join();
  });
}

void Batcher::work() {
  const InferenceModes modes;
  at::init_num_threads();
  for (bool is_open = true; is_open;) {
    is_open = take_arrivals();
    std::erase_if(tasks_, [&](const auto& entry) {
      if (!is_open) {
        entry.second.channel->cancel();
      }
      return !entry.second.channel->is_open() && (scheduler_.remove(entry.first), true);
    });
    const Scheduler::Round round = scheduler_.next();
    publish();
    std::ranges::for_each(round.edits, backend_.edit);
    std::ranges::for_each(round.feeds, [&](const Feed& feed) { run(feed); });
  }
}

/// Waits until there is work. False once it is closed.
bool Batcher::take_arrivals() {
  std::unique_lock lock(shared_->mutex);
  shared_->changed.wait(lock, [&] { return shared_->is_closed || !shared_->arrivals.empty() || !tasks_.empty(); });
  for (Task& task : std::exchange(shared_->arrivals, {})) {
    scheduler_.add(++last_id_, std::move(task.prompt));
    tasks_.emplace(last_id_, std::move(task));
  }
  shared_->stats.waiting = scheduler_.waiting();
  return !shared_->is_closed;
}

void Batcher::run(const Feed& feed) {
  at::Tensor logits;
  try {
    logits = backend_.logits(feed);
  } catch (const std::exception&) {
    // A step has a token for each row. They try again apart, so that only the one at fault fails.
    for (size_t row = 0; row < feed.rows.size(); ++row) {
      feed.rows.size() == 1 ? fail(feed.rows[0].sequence) : run({{feed.rows[row]}, {feed.tokens[row]}});
    }
    return;
  }
  ++counts_.steps;
  counts_.read_tokens += std::ssize(feed.tokens);
  for (int64_t row = 0; row < std::ssize(feed.rows); ++row) {
    try {
      if (feed.rows[row].is_due) {
        const auto width = static_cast<size_t>(spec_.vocabulary);
        advance(feed.rows[row].sequence, {logits.mutable_data_ptr<float>() + row * width, width});
      }
    } catch (const std::exception&) {
      fail(feed.rows[row].sequence);
    }
  }
}

void Batcher::advance(SequenceId id, std::span<float> logits) {
  Task& task = tasks_.at(id);
  const int64_t token = task.sampler.next(logits), reused = scheduler_.reused_by(id);
  const bool stops = std::ranges::find(task.stop_tokens, token) != task.stop_tokens.end();
  const Finish finish = stops ? Finish::Stop : --task.remaining == 0 ? Finish::Length : Finish::Running;
  const std::shared_ptr<Channel> channel = task.channel;
  ++counts_.new_tokens;
  if (finish == Finish::Running) {
    scheduler_.append(id, token);
  } else {
    scheduler_.remove(id);
    tasks_.erase(id);
    publish();
  }
  channel->put(token, reused, finish);
}

/// With the exception that is being handled.
void Batcher::fail(SequenceId id) {
  const std::shared_ptr<Channel> channel = tasks_.at(id).channel;
  scheduler_.remove(id, /*is_spoilt=*/true);
  tasks_.erase(id);
  publish();
  channel->fail(std::current_exception());
}

void Batcher::publish() {
  counts_.running = scheduler_.running();
  counts_.waiting = scheduler_.waiting();
  counts_.cache_bytes = scheduler_.bytes();
  const std::lock_guard lock(shared_->mutex);
  shared_->stats = counts_;
}

}  // namespace stillrun
