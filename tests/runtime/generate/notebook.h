#pragma once

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <span>

#include "runtime/generate/scheduler.h"

namespace stillrun::testing {

using TokenIds = std::vector<int64_t>;

constexpr int64_t kVocabulary = 5;

/// A model whose next token depends on every earlier one.
inline int64_t token_after(const TokenIds& tokens) {
  const auto mix = [](int64_t hash, int64_t token) { return (hash * 31 + token + 1) % 1'000'003; };
  return std::accumulate(tokens.begin(), tokens.end(), int64_t{7}, mix) % kVocabulary;
}

inline TokenIds continuation_of(TokenIds tokens, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    tokens.push_back(token_after(tokens));
  }
  return {tokens.end() - count, tokens.end()};
}

/// Stands for a cache: it holds the very tokens that each slot has read.
class Notebook {
 public:
  void apply(const SlotEdit& edit) {
    const TokenIds from = slots_[edit.source.value_or(edit.slot)];
    ASSERT_LE(edit.count, std::ssize(from));
    slots_[edit.slot].assign(from.begin(), from.begin() + edit.count);
  }

  /// Gives each row's next token.
  TokenIds read(const Feed& feed) {
    const size_t count = feed.tokens.size() / feed.rows.size();
    TokenIds next;
    for (const Feed::Row& row : feed.rows) {
      TokenIds& held = slots_[row.slot];
      EXPECT_EQ(std::ssize(held), row.past);
      const auto own = std::span(feed.tokens).subspan(next.size() * count, count - (feed.last_position ? 1 : 0));
      held.insert(held.end(), own.begin(), own.end());
      next.push_back(token_after(held));
    }
    return next;
  }

  int64_t tokens() const {
    int64_t sum = 0;
    for (const auto& [slot, held] : slots_) {
      sum += std::ssize(held);
    }
    return sum;
  }

 private:
  std::map<int64_t, TokenIds> slots_;
};

}  // namespace stillrun::testing
