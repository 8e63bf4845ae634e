#include <ATen/ops/linear.h>
#include <gtest/gtest.h>

#include "runtime/engine/engine.h"
#include "runtime/program/text.h"
#include "tests/runtime/modules.h"
#include "tests/runtime/samples.h"

namespace stillrun::testing {
namespace {

std::string error_of_parsing(const std::string& text) {
  return error_of([&] { parse_program(text, {noise({3, 2})}); });
}

std::string edited(const std::string& from, const std::string& to) {
  std::string text = kProgramText;
  return text.replace(text.find(from), from.size(), to);
}

std::string repeated(const std::string& text, int count) {
  return c10::Join("", std::vector(count, text));
}

TEST(Program, ReadsBackFromItsTextAndRuns) {
  const at::Tensor weight = noise({3, 2}), x = noise({1, 2});
  const Program program = parse_program(kProgramText, {weight});
  std::vector<at::Tensor> tensors;
  EXPECT_EQ(to_text(program, tensors), kProgramText);

  const Engine engine(program, {.debug = true});
  std::vector<c10::IValue> arguments{x, 3};
  EXPECT_TRUE(close(engine.run(engine.method("forward"), arguments).toListRef()[0], at::linear(x, weight).mul(8)));
}

TEST(Program, TheParserNamesEachFault) {
  expect_contains(error_of_parsing(edited("Tensor 0", "Tensor 1")), "no such tensor in line 1");
  expect_contains(error_of_parsing(edited("(%1, %7, %3)", "(%1, %8, %3)")), "not defined in line 9");
  expect_contains(error_of_parsing(edited("(%1, %7, %3)", "(%1, %2, %3)")), "on (Tensor, int, NoneType)");
  expect_contains(error_of_parsing(edited("list Tensor (%14)", "list Tensor (%11)")), "outside its scope");
  expect_contains(error_of_parsing(edited("} (%8)", "} (%2)")), "one branch gives");
  expect_contains(error_of_parsing(edited("(%4, %11)", "(%4)")), "a loop starts with");
  expect_contains(error_of_parsing(edited("if %13", "if %2")), "no bool");
  expect_contains(error_of_parsing(kProgramText.substr(0, 300)), "in line");
}

TEST(Program, NothingNestsWithoutLimit) {
  constexpr int kDeep = 100'000;
  expect_contains(error_of_parsing("attribute \"a\" " + repeated("List[", kDeep)), "more than 64 deep");
  expect_contains(error_of_parsing("method \"forward\" (%1 \"x\" bool) {" + repeated("if %1 {", kDeep)),
                  "more than 64 deep");
  std::string doubling = "method \"forward\" (%1 \"x\" bool) {";
  for (int id = 1; id < 60; ++id) {
    doubling += c10::str(" %", id + 1, " = call prim::TupleConstruct (%", id, ", %", id, ")");
  }
  expect_contains(error_of_parsing(doubling), "65536 parts");
}

TEST(Program, TheVerifierBlamesThePass) {
  Graph graph = parse_program(kProgramText, {noise({3, 2})}).methods[0];
  std::swap(graph.body.nodes[0], graph.body.nodes[1]);
  expect_contains(error_of([&] { verify(graph, "swapping"); }), "after swapping: a value is used outside its scope");
}

}  // namespace
}  // namespace stillrun::testing
