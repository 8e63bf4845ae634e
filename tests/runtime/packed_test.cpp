#include "runtime/archive/packed.h"

#include <gtest/gtest.h>

#include <fstream>
#include <random>

#include "runtime/engine/engine.h"
#include "runtime/program/text.h"
#include "tests/fuzz/reader_target.h"
#include "tests/runtime/modules.h"
#include "tests/runtime/samples.h"

namespace stillrun::testing {
namespace {

TEST(Packed, AModelOpensMappedOrCopied) {
  const Script script = mlp();
  const std::filesystem::path path = std::filesystem::path(::testing::TempDir()) / "mlp.stillrun";
  script.compile({.max_plans = 0}).save(path, {.packed = true});
  const Model mapped = Model::load(path), copied = Model::load(path, {.max_plans = 1}, {.mmap = false, .verify = true});
  const Model as_saved = Model::load(path, std::nullopt, {.mmap = false});
  const at::Tensor x = noise({3, 19});
  EXPECT_TRUE(close(mapped.run({x}), script.interpret({x})));
  EXPECT_EQ(mapped.stats().plans, 0);

  std::ofstream(path) << "written over";
  EXPECT_TRUE(close(copied.run({x}), script.interpret({x})));
  EXPECT_EQ(copied.stats().plans, 1);
  EXPECT_TRUE(close(as_saved.run({x}), script.interpret({x})));
  EXPECT_EQ(as_saved.stats().plans, 0);
  std::filesystem::remove(path);
}

TEST(Packed, PrecisionIsAnOptionAndThenAPropertyOfTheWeights) {
  const Script script = mlp();
  const std::filesystem::path path = std::filesystem::path(::testing::TempDir()) / "int8.stillrun";
  const at::Tensor x = noise({3, 19}), exact = script.interpret({x});
  script.save(path);
  const Model model = Model::load(path, {.precision = Precision::Int8});
  const at::Tensor rounded = model.run({x}).toTensor();
  EXPECT_EQ(model.explain({x}).steps[1].precision, "int8");
  EXPECT_EQ(model.stats().precision, "int8");
  EXPECT_LT(rounded.sub(exact).norm().item<float>(), 0.05 * exact.norm().item<float>());

  model.save(path);
  EXPECT_TRUE(Model::load(path, Options()).run({x}).toTensor().equal(rounded));
  expect_contains(error_of([&] { Model::load(path, {.precision = Precision::Int4}); }), "rounded to int8 already");
  std::filesystem::remove(path);
}

TEST(Packed, SeveralProgramsShareOneSetOfWeights) {
  const at::Tensor weight = noise({320, 200}), x = noise({1, 200});
  std::string tripling = kProgramText;
  tripling.replace(tripling.find("float 2"), 7, "float 3");
  const Engine first(parse_program(kProgramText, {weight}), {}), second(parse_program(tripling, {weight}), {});
  std::string bytes;
  write_packed({{Archive::kMain, &first}, {"decode", &second}}, {}, [&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  EXPECT_LT(bytes.size(), weight.nbytes() * 1.1);

  const Archive archive = read_archive(Input::of_bytes(bytes, "two programs"));
  EXPECT_EQ(archive.weights.size(), 1);
  for (const auto& [name, factor] : {std::pair(Archive::kMain, 2), {"decode", 3}}) {
    const Engine engine(archive.programs.at(name).program, {});
    std::vector<c10::IValue> arguments{x, 1};
    EXPECT_TRUE(close(engine.run(engine.method("forward"), arguments).toListRef()[0], x.mm(weight.t()).mul(factor)));
  }
}

/// Replaces a short stretch by another part of the text, or by a number at some edge.
void mutate(std::string& text, std::mt19937& random) {
  static const std::vector<std::string> kEdges = {
      "", "0", "1", "-1", "17", "4294967296", "72057594037927936", "9223372036854775807"};
  const std::string other =
      random() % 2 ? kEdges[random() % kEdges.size()] : text.substr(random() % text.size(), random() % 40);
  text.replace(random() % text.size(), random() % 2 ? 1 : random() % 12, other);
}

/// STILLRUN_FUZZ sets the number of inputs.
TEST(Packed, TheReaderTakesOrRefusesAnyText) {
  const std::string sample = kManifestText + '\0' + kProgramText;
  ASSERT_TRUE(reads_as_archive(sample));
  const char* wanted = std::getenv("STILLRUN_FUZZ");
  const int count = wanted ? std::stoi(wanted) : 3000;
  int taken = 0;
  for (int seed = 0; seed < count; ++seed) {
    std::mt19937 random(seed);
    std::string text = sample;
    for (int edits = 1 + seed % 3; edits > 0; --edits) {
      mutate(text, random);
    }
    ASSERT_NO_THROW(taken += reads_as_archive(text) ? 1 : 0) << text;
  }
  EXPECT_GT(taken, count / 100);
  EXPECT_LT(taken, count / 2);
}

}  // namespace
}  // namespace stillrun::testing
