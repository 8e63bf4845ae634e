#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <random>
#include <thread>

#include "tests/runtime/modules.h"

namespace stillrun::testing {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;  // A sanitizer holds on to freed memory.
#else
constexpr bool kSanitized = false;
#endif

constexpr size_t kThreads = 8;
constexpr size_t kRounds = 10;
constexpr int64_t kRows = 50;

double resident_mb() {
  double size = 0;
  double pages = 0;
  std::ifstream("/proc/self/statm") >> size >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1e6;
}

Script ranker() {
  return {R"(
def forward(self, dense, ids):
    pooled = torch.embedding(self.table, ids).sum(1)
    x = torch.cat([torch.linear(dense, self.w1).relu(), pooled], 1)
    return torch.linear(x, self.w2).softmax(-1) + pooled[:, :5]
)",
          {{"table", noise({kRows, 16})}, {"w1", noise({24, 13})}, {"w2", noise({5, 40})}}};
}

/// Requests at mixed shapes, which any thread may send to a model, and a count of those that went as they should.
class Traffic {
 public:
  Traffic(const Script& script, const Model& model) : model_(model) {
    for (const int64_t batch : {1, 2, 3, 5, 8, 13}) {
      // With two requests of one shape, an answer left over from another call is wrong.
      for (const int64_t bag : {1, 2, 2, 4}) {
        const at::Tensor dense = noise({batch, 13});
        const at::Tensor ids = noise({batch, bag}).to(at::kLong).random_(kRows);
        const c10::IValue answer = model.run({dense, ids});
        EXPECT_TRUE(close(answer, script.interpret({dense, ids})));
        good_.push_back({{dense, ids}, answer.toTensor().clone()});

        const at::Tensor outside = ids.clone();
        outside[-1][-1].fill_(kRows);
        bad_.insert(bad_.end(),
                    {{noise({batch, 12}), ids}, {dense, outside}, {dense, ids.to(at::kFloat)}, {dense, "ids"}});
      }
    }
  }

  /// One in ten is bad.
  void send(size_t calls, std::minstd_rand& random) {
    for (size_t turn = 0; turn < calls; ++turn) {
      if (turn % 10 == 9) {
        refused += refuses(bad_[random() % bad_.size()]) ? 1 : 0;
      } else {
        const Request& request = good_[random() % good_.size()];
        right += request.is_answered_by(model_) ? 1 : 0;
      }
    }
  }

  bool is_answered_by(const Model& model) const {
    return std::ranges::all_of(good_, [&](const Request& request) { return request.is_answered_by(model); });
  }

  std::atomic<size_t> right = 0;
  std::atomic<size_t> refused = 0;

 private:
  struct Request {
    Model::Arguments arguments;
    at::Tensor answer;

    bool is_answered_by(const Model& model) const { return model.run(arguments).toTensor().equal(answer); }
  };

  bool refuses(const Model::Arguments& arguments) const {
    try {
      model_.run(arguments);
    } catch (const std::exception&) {
      return true;
    }
    return false;
  }

  Model model_;
  std::vector<Request> good_;
  std::vector<Model::Arguments> bad_;
};

TEST(Concurrency, SoakWithBadRequestsTrimsAndSavesStaysRightAndFlat) {
  const char* length = std::getenv("STILLRUN_SOAK");
  const size_t calls = length && std::string_view(length) == "full" ? 1'000'000 : 40'000;
  const auto path = std::filesystem::path(::testing::TempDir()) / ("stillrun_soak_" + std::to_string(getpid()) + ".pt");
  const Script script = ranker();
  const Model model = script.compile();
  Traffic traffic(script, model);
  model.save(path);  // The first one pages in LibTorch's code for it.

  std::vector<double> resident;
  resident.reserve(kRounds);
  std::barrier end_of_round(kThreads, [&]() noexcept { resident.push_back(resident_mb()); });
  size_t upkeeps = 0;
  const auto start = std::chrono::steady_clock::now();
  {
    const std::jthread upkeep([&](const std::stop_token& stop) {
      for (uint64_t counted = 0; !stop.stop_requested(); ++upkeeps) {
        const Stats stats = model.stats();
        EXPECT_GE(stats.calls, std::exchange(counted, stats.calls));
        model.trim();
        model.save(path);
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    });
    std::vector<std::jthread> clients;
    clients.reserve(kThreads);
    for (size_t client = 1; client <= kThreads; ++client) {
      clients.emplace_back([&, client] {
        std::minstd_rand random(client);
        for (size_t round = 0; round < kRounds; ++round) {
          traffic.send(calls / (kThreads * kRounds), random);
          end_of_round.arrive_and_wait();
        }
      });
    }
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  const double most = std::ranges::max(resident);
  std::cout << "C++: " << calls << " calls in " << time.count() << " s, " << traffic.right << " right and "
            << traffic.refused << " refused, beside " << upkeeps << " trims and saves\n"
            << resident.front() << " MB resident after the first tenth, and " << most << " MB at most\n";

  EXPECT_EQ(traffic.right, calls / 10 * 9);
  EXPECT_EQ(traffic.refused, calls / 10);
  EXPECT_GT(upkeeps, 0U);
  EXPECT_GE(model.stats().calls, traffic.right);
  EXPECT_TRUE(traffic.is_answered_by(Model::load(path)));
  std::filesystem::remove(path);
  if (!kSanitized) {
    EXPECT_GT(resident.front(), 0);
    EXPECT_LT(most - resident.front(), 2);
  }
}

}  // namespace
}  // namespace stillrun::testing
