#include "runtime/generate/scheduler.h"

#include <algorithm>
#include <random>

#include "tests/runtime/generate/notebook.h"

namespace stillrun::testing {
namespace {

Scheduler::Limits roomy() {
  return {.batch = 4, .slots = 8, .bytes = 10'000, .token_bytes = 1, .chunks = {256, 64, 16, 4, 3, 2}};
}

/// Runs a scheduler's rounds on a notebook.
class Driver {
 public:
  explicit Driver(const Scheduler::Limits& limits) : limits_(limits), scheduler_(limits) {}

  SequenceId add(const TokenIds& prompt, int64_t count) {
    scheduler_.add(requests_.size(), prompt);
    requests_.push_back({prompt, count});
    return requests_.size() - 1;
  }

  void cancel(SequenceId id) {
    requests_[id].count = std::ssize(requests_[id].tokens);
    scheduler_.remove(id);
  }

  std::vector<Feed> round() {
    const Scheduler::Round round = scheduler_.next();
    for (const SlotEdit& edit : round.edits) {
      notebook_.apply(edit);
    }
    for (const Feed& feed : round.feeds) {
      run(feed);
    }
    EXPECT_LE(notebook_.tokens(), limits_.bytes);
    return round.feeds;
  }

  /// Gives the tokens that were read.
  int64_t finish() {
    int64_t tokens = 0;
    for (int rounds = 0; scheduler_.running() + scheduler_.waiting() > 0 && rounds < 100'000; ++rounds) {
      std::ranges::for_each(round(), [&](const Feed& feed) { tokens += std::ssize(feed.tokens); });
    }
    for (const Request& request : requests_) {
      EXPECT_EQ(request.tokens, continuation_of(request.prompt, request.count));
    }
    return tokens;
  }

  TokenIds whole(SequenceId id) const {
    TokenIds tokens = requests_[id].prompt;
    tokens.insert(tokens.end(), requests_[id].tokens.begin(), requests_[id].tokens.end());
    return tokens;
  }

 private:
  struct Request {
    TokenIds prompt;
    int64_t count;
    TokenIds tokens;
  };

  void run(const Feed& feed) {
    const TokenIds next = notebook_.read(feed);
    EXPECT_LE(std::ssize(feed.rows), limits_.batches ? limits_.batch : 1);
    for (size_t i = 0; i < next.size(); ++i) {
      const SequenceId id = feed.rows[i].sequence;
      EXPECT_TRUE(next.size() == 1 || std::ssize(whole(id)) <= limits_.horizon);
      if (feed.rows[i].is_due) {
        Request& request = requests_[id];
        request.tokens.push_back(next[i]);
        std::ssize(request.tokens) < request.count ? scheduler_.append(id, next[i]) : scheduler_.remove(id);
      }
    }
  }

  Scheduler::Limits limits_;
  Scheduler scheduler_;
  Notebook notebook_;
  std::vector<Request> requests_;
};

TEST(Scheduler, ALongPromptStallsNeitherAStepNorAShortPrompt) {
  Driver driver(roomy());
  const SequenceId running = driver.add({1}, 50);
  driver.add(TokenIds(2000, 2), 1);
  const SequenceId later = driver.add(TokenIds(16, 3), 1);
  for (int round = 1; round < 20; ++round) {
    int64_t tokens = 0;
    std::ranges::for_each(driver.round(), [&](const Feed& feed) { tokens += std::ssize(feed.tokens); });
    EXPECT_LE(tokens, 65);
    EXPECT_EQ(std::ssize(driver.whole(running)), 1 + round);
  }
  EXPECT_EQ(driver.whole(later).size(), 17U);
  driver.finish();
}

TEST(Scheduler, TwoConversationsWithOneStartEachReadOnlyTheirNewTokens) {
  Driver driver(roomy());
  TokenIds prompt(100, 1);
  std::vector<SequenceId> turns;
  for (const int64_t own : {2, 3}) {
    prompt.back() = own;
    turns.push_back(driver.add(prompt, 10));
    EXPECT_EQ(driver.finish(), own == 2 ? 109 : 10);
  }
  for (const SequenceId turn : turns) {
    driver.add(driver.whole(turn), 1);
    EXPECT_EQ(driver.finish(), 1);
  }
}

TEST(Scheduler, ASequenceThatPassesTheHorizonIsReadAgain) {
  Scheduler::Limits limits = roomy();
  limits.horizon = 15;
  Driver driver(limits);
  driver.add(TokenIds(15, 1), 2);
  EXPECT_EQ(driver.finish(), 15 + 16);
}

TEST(Scheduler, RandomRequestsGetTheirOwnTokensWithinTheLimits) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
    Scheduler::Limits limits = roomy();
    limits.slots = limits.batch + below(4);
    limits.bytes = 130 + below(300);
    limits.crops = below(4) > 0;
    limits.batches = below(4) > 0;
    limits.horizon = below(4) > 0 ? limits.horizon : 40;
    limits.chunks.resize(below(7));
    Driver driver(limits);
    for (int64_t count = 0; count < 30; ++count) {
      TokenIds prompt = count > 0 && below(2) > 0 ? driver.whole(below(count)) : TokenIds();
      prompt.resize(std::min(std::ssize(prompt), below(70)));
      std::generate_n(std::back_inserter(prompt), 1 + below(20), [&] { return below(kVocabulary); });
      driver.add(prompt, 1 + below(40));
      for (int64_t rounds = below(15); rounds > 0; --rounds) {
        driver.round();
      }
      if (below(8) == 0) {
        driver.cancel(below(count + 1));
      }
    }
    driver.finish();
    ASSERT_FALSE(HasFailure()) << "with seed " << seed;
  }
}

}  // namespace
}  // namespace stillrun::testing
