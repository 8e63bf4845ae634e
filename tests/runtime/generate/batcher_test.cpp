#include "runtime/generate/batcher.h"

#include <ATen/ops/zeros.h>

#include "tests/runtime/generate/notebook.h"

namespace stillrun::testing {
namespace {

constexpr const char* kSpec = R"(version 1 vocabulary 6 context 200 horizon 200 batches 1 chunks (16, 2) stop ()
                                 sampling 0 0 1 0 1 keys "Float" (2, 1, 8, 0) state "Half" (3))";

/// Its model fails on any call with the token 5, which it never writes itself.
std::unique_ptr<Batcher> make_batcher() {
  const auto notebook = std::make_shared<Notebook>();
  const auto logits = [notebook](const Feed& feed) {
    TORCH_CHECK(std::ranges::count(feed.tokens, kVocabulary) == 0, "the model has failed");
    const TokenIds next = notebook->read(feed);
    at::Tensor all = at::zeros({std::ssize(next), kVocabulary + 1});
    for (size_t row = 0; row < next.size(); ++row) {
      all.mutable_data_ptr<float>()[row * (kVocabulary + 1) + next[row]] = 1;
    }
    return all;
  };
  const Scheduler::Limits limits{.batch = 4, .slots = 6, .bytes = 200, .token_bytes = 1, .chunks = {16, 2}};
  return std::make_unique<Batcher>(
      DecoderSpec::parse(kSpec), limits, 200,
      Batcher::Backend{[notebook](const SlotEdit& edit) { notebook->apply(edit); }, logits});
}

TokenIds all_of(Channel& channel) {
  TokenIds tokens;
  while (const std::optional<int64_t> token = channel.next()) {
    tokens.push_back(*token);
  }
  return tokens;
}

void send_requests(Batcher& batcher, unsigned seed) {
  std::mt19937 random(seed);
  for (int turn = 0; turn < 60; ++turn) {
    TokenIds prompt(1 + random() % 40);
    std::ranges::generate(prompt, [&] { return random() % 2; });
    const auto count = static_cast<int64_t>(1 + random() % 30);
    const std::shared_ptr<Channel> channel = batcher.submit({.prompt = prompt, .max_new_tokens = count});
    std::jthread canceller(turn % 5 == 0 ? std::jthread([&] { channel->cancel(); }) : std::jthread());
    const TokenIds tokens = all_of(*channel);
    EXPECT_EQ(tokens, continuation_of(prompt, channel->finish() == Finish::Cancelled ? std::ssize(tokens) : count));
    EXPECT_LE(batcher.stats().cache_bytes, 200);
  }
}

TEST(Concurrency, ThreadsShareABatcher) {
  const std::unique_ptr<Batcher> batcher = make_batcher();
  std::vector<std::jthread> threads;
  for (unsigned seed = 0; seed < 8; ++seed) {
    threads.emplace_back(send_requests, std::ref(*batcher), seed);
  }
  for (size_t length = 1; length < 20; ++length) {
    EXPECT_THROW(batcher->submit({.prompt = TokenIds(length % 2 == 0 ? length : 1, kVocabulary)})->next(), c10::Error);
  }
  threads.clear();
  EXPECT_LT(batcher->stats().steps, batcher->stats().read_tokens);
}

TEST(Concurrency, ClosingABatcherEndsEveryStream) {
  const std::unique_ptr<Batcher> batcher = make_batcher();
  std::vector<std::jthread> threads;
  for (int i = 0; i < 8; ++i) {
    threads.emplace_back([channel = batcher->submit({.prompt = {1}})] {
      all_of(*channel);
      EXPECT_NE(channel->finish(), Finish::Running);
    });
  }
  threads.emplace_back([&] { batcher->close(); });
  batcher->close();
  EXPECT_THROW(batcher->submit({.prompt = {1}}), c10::Error);
}

TEST(DecoderSpec, RefusesALaterVersionAndEachNumberThatIsOutOfRange) {
  const std::string text = kSpec;
  EXPECT_THROW(DecoderSpec::parse("version 2" + text.substr(9)), c10::NotImplementedError);
  for (const char* word : {"6 context", "200 horizon", "200 batches", "16,", "2, 1", "8, 0", "3)"}) {
    EXPECT_THROW(DecoderSpec::parse(std::string(text).insert(text.find(word), "-")), c10::Error) << word;
  }
}

}  // namespace
}  // namespace stillrun::testing
