#include <gtest/gtest.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "tests/runtime/modules.h"

namespace stillrun::testing {
namespace {

TEST(Model, LoadsAnArchiveAndRunsAtChangingShapes) {
  const Script script = mlp();
  const std::filesystem::path path = std::filesystem::path(::testing::TempDir()) / "stillrun mlp é.pt";
  script.save(path);
  const Model model = Model::load(path, {.debug = true});
  std::filesystem::remove(path);
  for (const int64_t rows : {3, 40, 0, 3}) {
    const at::Tensor x = noise({rows, 19});
    EXPECT_TRUE(rows == 0 ? model.run({x}).toTensor().numel() == 0 : close(model.run({x}), script.interpret({x})));
  }
  EXPECT_EQ(model.explain({noise({3, 19})}).steps.size(), 3U);
}

TEST(Model, NamesAFileThatItCannotLoad) {
  const std::filesystem::path path = std::filesystem::path(::testing::TempDir()) / "stillrun_foreign.pt";
  std::filesystem::remove(path);
  expect_contains(error_of([&] { Model::load(path); }), "stillrun_foreign.pt': No such file");
  std::ofstream(path) << "not a model";
  expect_contains(error_of([&] { Model::load(path); }),
                  "stillrun_foreign.pt': it is truncated, or not a TorchScript archive");
  std::filesystem::remove(path);
}

TEST(Model, NamesAWrongArgumentAndWorksAfterwards) {
  const Script script = mlp();
  const Model model = script.compile();
  const at::Tensor x = noise({2, 19});
  expect_contains(error_of([&] { model.run({}); }), "'x' is missing");
  expect_contains(error_of([&] { model.run({x, x}); }), "at most 1");
  expect_contains(error_of([&] { model.run({3}); }), "'x' must be Tensor, but got int");
  expect_contains(error_of([&] { model.run({at::Tensor()}); }), "'x' has an undefined tensor");
  expect_contains(error_of([&] { model.run({x.to(c10::kMeta)}); }), "'x' has a tensor on the device 'meta'");
  expect_contains(error_of([&] { model.run({noise({2, 18})}); }), "cannot be multiplied");
  EXPECT_TRUE(close(model.run({}, {{"x", x}}), script.interpret({x})));
}

TEST(Model, RunsLoopsCutsAndContainers) {
  const Script script{R"(
def forward(self, xs: Tensor, gains: Dict[str, Tensor], scale: float = 2.0):
    h = torch.zeros_like(xs[0])
    steps = []
    for t in range(xs.size(0)):
        h = (xs[t] @ self.w + h * gains["h"]).tanh()
        steps.append(h)
    y = torch.stack(steps, 1).softmax(-1)
    return torch.cat([y[y > 0.2] * scale, h.sin().flatten()])
)",
                      {{"w", noise({7, 7})}}};
  const Model model = script.compile({.debug = true});
  c10::Dict<std::string, at::Tensor> gains;
  gains.insert("h", noise({7}));
  for (const int64_t trips : {9, 2, 9}) {
    const at::Tensor xs = noise({trips, 3, 7});
    EXPECT_TRUE(close(model.run({xs, gains}), script.interpret({xs, gains})));
  }
}

TEST(Concurrency, ThreadsWithMixedShapesAndBadCallsShareOneModel) {
  const Script script = mlp();
  const Model model = script.compile();
  std::vector<std::pair<at::Tensor, at::Tensor>> cases;
  for (int64_t rows = 1; rows <= 11; ++rows) {
    const at::Tensor x = noise({rows, 19});
    cases.emplace_back(x, script.compile().run({x}).toTensor());
  }
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(6);
    for (size_t thread = 0; thread < 6; ++thread) {
      threads.emplace_back([&, thread] {
        for (size_t i = 0; i < 300; ++i) {
          const auto& [x, want] = cases[(thread + i * 7) % cases.size()];
          wrong += model.run({x}).toTensor().equal(want) ? 0 : 1;
          wrong += i % 50 == 0 && error_of([&] { model.run({1}); }) == "no error" ? 1 : 0;
        }
      });
    }
  }
  EXPECT_EQ(wrong, 0);
}

TEST(Concurrency, CallsThatWriteStateTakeTurns) {
  const Script script{"def forward(self, x):\n    self.total.add_(x)\n    return self.total * 1\n",
                      {{"total", noise({64}).zero_()}}};
  const Model model = script.compile();
  const at::Tensor one = noise({64}).fill_(1);
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&] {
        for (int i = 0; i < 500; ++i) {
          model.run({one});
        }
      });
    }
  }
  EXPECT_TRUE(model.run({one}).toTensor().equal(one.mul(2001)));
}

}  // namespace
}  // namespace stillrun::testing
