#pragma once

// Decides which tokens each call of the model reads, and whose cache lies where. It is plain data, and knows no model.

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

namespace stillrun {

using SequenceId = uint64_t;

/// One call of the model. Each row reads equally many tokens, after those that its slot of the cache holds.
struct Feed {
  struct Row {
    SequenceId sequence = 0;
    int64_t slot = 0, past = 0;
    bool is_due = false;  ///< It reads its last token, so the logits give the next.
  };

  std::vector<Row> rows;
  std::vector<int64_t> tokens;  ///< Row by row.
  /// Takes the place of the last token's position. That token only shows the model how long the sequence is.
  std::optional<int64_t> last_position;
};

/// A change to a slot of the cache. It keeps its first `count` tokens, or else gets those of `source`.
struct SlotEdit {
  int64_t slot = 0, count = 0;
  std::optional<int64_t> source;
};

class Scheduler {
 public:
  struct Limits {
    int64_t batch = 1, slots = 1;
    int64_t bytes = 0;                        ///< For all slots.
    int64_t slot_bytes = 0, token_bytes = 0;  ///< What a slot in use takes, and each token in it.
    bool crops = true;                        ///< A slot can go back to fewer tokens, unlike a recurrent state.
    int64_t horizon = INT64_MAX;              ///< These three are as in `DecoderSpec`.
    bool batches = true;
    std::vector<int64_t> chunks;
  };

  /// The edits come first.
  struct Round {
    std::vector<SlotEdit> edits;
    std::vector<Feed> feeds;
  };

  explicit Scheduler(Limits limits) : limits_(std::move(limits)), slots_(limits_.slots) {}

  /// The sequence waits for its turn. It must fit within the bytes by itself, however long it grows.
  void add(SequenceId id, std::vector<int64_t> prompt);

  /// Each row that was due needs this or `remove` before the next round.
  void append(SequenceId id, int64_t token);

  /// Its cache stays for as long as there is room, unless that is spoilt.
  void remove(SequenceId id, bool is_spoilt = false);

  /// A step for every running sequence, and a bounded share of the prompts. It counts the feeds as done.
  Round next();

  /// The tokens of a running sequence's prompt that it has not had to read.
  int64_t reused_by(SequenceId id) const;

  int64_t running() const { return std::ssize(running_); }
  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t bytes() const;

 private:
  struct Slot {
    std::vector<int64_t> tokens;
    bool is_taken = false;
    bool is_far = false;  ///< It was filled for a sequence beyond the horizon.
    uint64_t last_use = 0;
  };

  struct Sequence {
    SequenceId id;
    std::vector<int64_t> tokens;
    int64_t slot = -1;
    std::optional<int64_t> reused;
    uint64_t last_chunk = 0;
  };

  int64_t cost(size_t tokens) const;
  int64_t needed() const;
  int64_t unread(const Sequence& sequence) const;
  bool is_far(const Sequence& sequence) const { return std::ssize(sequence.tokens) > limits_.horizon; }
  int64_t reusable(const Slot& slot, const Sequence& sequence) const;

  void crop(int64_t slot, int64_t count);
  void release(Sequence& sequence);
  int64_t spare_slot() const;
  void evict();
  void admit(Sequence sequence);
  void read(Sequence& sequence, int64_t count, Feed& feed);
  int64_t read_chunk(Sequence& sequence, int64_t most);

  Limits limits_;
  std::vector<Slot> slots_;
  std::vector<Sequence> running_;  // The oldest is first.
  std::deque<Sequence> waiting_;
  Round round_;
  uint64_t clock_ = 0;
};

}  // namespace stillrun
