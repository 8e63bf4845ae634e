#include "runtime/generate/scheduler.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace stillrun {
namespace {

// The tokens of prompts in one round: when others wait for their next token meanwhile, and when none do.
constexpr int64_t kTokensBetweenSteps = 64, kTokensAlone = 256;

}  // namespace

void Scheduler::add(SequenceId id, std::vector<int64_t> prompt) {
  waiting_.push_back({id, std::move(prompt)});
}

void Scheduler::append(SequenceId id, int64_t token) {
  std::ranges::find(running_, id, &Sequence::id)->tokens.push_back(token);
}

void Scheduler::remove(SequenceId id, bool is_spoilt) {
  const auto found = std::ranges::find(running_, id, &Sequence::id);
  if (found == running_.end()) {
    std::erase_if(waiting_, [&](const Sequence& sequence) { return sequence.id == id; });
    return;
  }
  if (is_spoilt) {
    crop(found->slot, 0);
  }
  release(*found);
  running_.erase(found);
}

int64_t Scheduler::reused_by(SequenceId id) const {
  return std::ranges::find(running_, id, &Sequence::id)->reused.value_or(0);
}

int64_t Scheduler::cost(size_t tokens) const {
  return tokens == 0 ? 0 : limits_.slot_bytes + static_cast<int64_t>(tokens) * limits_.token_bytes;
}

int64_t Scheduler::bytes() const {
  int64_t sum = 0;
  for (const Slot& slot : slots_) {
    sum += cost(slot.tokens.size());
  }
  return sum;
}

/// By the running sequences, once they have read all their tokens.
int64_t Scheduler::needed() const {
  int64_t sum = 0;
  for (const Sequence& sequence : running_) {
    sum += cost(sequence.tokens.size());
  }
  return sum;
}

int64_t Scheduler::unread(const Sequence& sequence) const {
  return std::ssize(sequence.tokens) - std::ssize(slots_[sequence.slot].tokens);
}

/// The last token is always read, for its logits.
int64_t Scheduler::reusable(const Slot& slot, const Sequence& sequence) const {
  const auto end =
      std::mismatch(slot.tokens.begin(), slot.tokens.end(), sequence.tokens.begin(), sequence.tokens.end() - 1);
  const bool can = slot.is_far == is_far(sequence) && (limits_.crops || end.first == slot.tokens.end());
  return can ? end.first - slot.tokens.begin() : 0;
}

void Scheduler::crop(int64_t slot, int64_t count) {
  if (count < std::ssize(slots_[slot].tokens)) {
    slots_[slot].tokens.resize(count);
    round_.edits.push_back({slot, count});
  }
}

void Scheduler::release(Sequence& sequence) {
  Slot& slot = slots_[std::exchange(sequence.slot, -1)];
  slot.is_taken = false;
  slot.last_use = ++clock_;
}

/// An empty one, or else that which has been idle for longest.
int64_t Scheduler::spare_slot() const {
  const auto worth = [](const Slot& slot) { return std::tuple(slot.is_taken, !slot.tokens.empty(), slot.last_use); };
  return std::ranges::min_element(slots_, {}, worth) - slots_.begin();
}

/// Empties idle slots, the stalest first, until the rest fit beside the running sequences.
void Scheduler::evict() {
  std::vector<int64_t> idle;
  for (int64_t slot = 0; slot < limits_.slots; ++slot) {
    if (!slots_[slot].is_taken) {
      idle.push_back(slot);
    }
  }
  std::ranges::sort(idle, std::greater(), [&](int64_t slot) { return slots_[slot].last_use; });
  int64_t room = limits_.bytes - needed();
  for (const int64_t slot : idle) {
    room -= cost(slots_[slot].tokens.size());
    if (room < 0) {
      crop(slot, 0);
    }
  }
}

/// It takes over the idle slot that it continues. Of another it gets a copy if there is room, since that one's
/// conversation may go on too.
void Scheduler::admit(Sequence sequence) {
  const auto gain = [&](const Slot& slot) { return std::pair(reusable(slot, sequence), !slot.is_taken); };
  const int64_t source = std::ranges::max_element(slots_, {}, gain) - slots_.begin();
  Slot& from = slots_[source];
  const int64_t count = reusable(from, sequence);
  const bool is_tight = needed() + cost(sequence.tokens.size()) + cost(from.tokens.size()) > limits_.bytes;
  const bool takes_over = count > 0 && !from.is_taken && (count + 1 >= std::ssize(from.tokens) || is_tight);
  const int64_t own = takes_over ? source : spare_slot();
  crop(own, own == source ? count : 0);
  from.last_use = count > 0 ? ++clock_ : from.last_use;
  slots_[own].is_taken = true;
  slots_[own].is_far = is_far(sequence);
  sequence.slot = own;
  sequence.reused = sequence.reused.value_or(count);
  running_.push_back(std::move(sequence));
  evict();
  if (own != source && count > 0) {
    slots_[own].tokens.assign(from.tokens.begin(), from.tokens.begin() + count);
    round_.edits.push_back({own, count, source});
  }
}

void Scheduler::read(Sequence& sequence, int64_t count, Feed& feed) {
  std::vector<int64_t>& held = slots_[sequence.slot].tokens;
  const auto first = sequence.tokens.begin() + std::ssize(held);
  feed.rows.push_back({sequence.id, sequence.slot, std::ssize(held), count == unread(sequence)});
  feed.tokens.insert(feed.tokens.end(), first, first + count);
  held.insert(held.end(), first, first + count);
}

/// Gives the size of the chunk, or 0 if none fits.
int64_t Scheduler::read_chunk(Sequence& sequence, int64_t most) {
  const auto fitting =
      std::ranges::find_if(limits_.chunks, [&](int64_t size) { return size <= std::min(most, unread(sequence)); });
  if (fitting == limits_.chunks.end()) {
    return 0;
  }
  Feed& feed = round_.feeds.emplace_back();
  const bool shows_length = is_far(sequence) && *fitting < unread(sequence);
  read(sequence, *fitting - (shows_length ? 1 : 0), feed);
  if (shows_length) {
    feed.tokens.push_back(sequence.tokens.back());
    feed.last_position = std::ssize(sequence.tokens) - 1;
  }
  sequence.last_chunk = ++clock_;
  return *fitting;
}

Scheduler::Round Scheduler::next() {
  while (needed() > limits_.bytes) {  // The youngest gives way, and later reads its tokens again.
    release(running_.back());
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
  }
  for (const Sequence& sequence : running_) {
    if (std::exchange(slots_[sequence.slot].is_far, is_far(sequence)) != is_far(sequence)) {
      crop(sequence.slot, 0);
    }
  }
  for (; waiting() > 0 && running() < limits_.batch && needed() + cost(waiting_[0].tokens.size()) <= limits_.bytes;
       waiting_.pop_front()) {
    admit(std::move(waiting_[0]));
  }
  evict();

  Feed step;
  std::vector<Sequence*> readers;
  for (Sequence& sequence : running_) {
    if (!limits_.chunks.empty() && unread(sequence) >= limits_.chunks.back()) {
      readers.push_back(&sequence);
    } else {
      read(sequence, 1, limits_.batches && !is_far(sequence) ? step : round_.feeds.emplace_back());
    }
  }
  if (!step.rows.empty()) {
    round_.feeds.push_back(std::move(step));
  }
  int64_t share = round_.feeds.empty() ? kTokensAlone : kTokensBetweenSteps;
  share = std::max(share, limits_.chunks.empty() ? 0 : limits_.chunks.back());
  std::ranges::stable_sort(readers, {}, &Sequence::last_chunk);
  for (Sequence* reader : readers) {
    // A call costs as much as some tokens do, so what is left of the share goes only to a prompt that it finishes.
    if (reader == readers[0] || unread(*reader) <= share) {
      share -= read_chunk(*reader, share);
    }
  }
  return std::exchange(round_, {});
}

}  // namespace stillrun
