#include <gtest/gtest.h>

#include "tests/runtime/modules.h"

namespace stillrun::testing {
namespace {

using Kernels = std::vector<std::string>;

/// Checks `body`, over square matrices a, b, c and weights A, B, C, against the interpreter, and tells what ran.
Report evaluate(const std::string& body) {
  const Script script{"def forward(self, a, b, c):\n    A, B, C = self.A, self.B, self.C\n    " + body + "\n",
                      {{"A", noise({13, 13})}, {"B", noise({13, 13})}, {"C", noise({13, 13}).abs().add(1)}}};
  const Model model = script.compile({.linear = Linear::Blas});
  const std::vector<c10::IValue> arguments{noise({13, 13}), noise({13, 13}), noise({13, 13}).abs()};
  for (int call = 0; call < 2; ++call) {
    const auto copies = [&] {
      return std::vector<c10::IValue>{arguments[0].deepcopy(), arguments[1].deepcopy(), arguments[2].deepcopy()};
    };
    EXPECT_TRUE(close(model.run(copies()), script.interpret(copies())));
  }
  return model.explain(arguments);
}

Kernels kernels(const Report& report) {
  Kernels names;
  for (const Report::Step& step : report.steps) {
    names.push_back(step.kernel);
  }
  return names;
}

TEST(Evaluator, ASignedScaledSumIsThreeCallsOnOneDestinationAndOnePass) {
  const Report report = evaluate("return torch.tanh(a @ A + 0.5 * (b @ B) - c @ C + A[0])");
  ASSERT_EQ(kernels(report), (Kernels{"blas", "blas", "blas", "elementwise"}));
  for (const Report::Step& step : report.steps) {
    EXPECT_EQ(step.output, report.steps[0].output);
  }
  EXPECT_EQ(report.arena_bytes, evaluate("return torch.tanh(a + A[0])").arena_bytes);
}

TEST(Evaluator, TwoSumsJoinIntoOne) {
  const Report report = evaluate("return (a @ A + b @ B) - (c @ C - a @ B)");
  EXPECT_EQ(kernels(report), Kernels(4, "blas"));
  EXPECT_EQ(report.arena_bytes, 0U);
}

TEST(Evaluator, PlusAndMinusAssignAccumulateInAnArgument) {
  const Report report = evaluate("a += b @ B\n    a -= c @ C\n    return a");
  EXPECT_EQ(kernels(report), (Kernels{"blas", "blas"}));
  EXPECT_EQ(report.arena_bytes, 0U);
}

TEST(Evaluator, TimesAndDivideAssignTakeTemporaries) {
  const Report report = evaluate("y = a @ A\n    y *= b @ B\n    y /= c @ C\n    return y");
  EXPECT_EQ(kernels(report), (Kernels{"blas", "blas", "blas", "elementwise"}));
  EXPECT_GT(report.arena_bytes, 0U);
}

TEST(Evaluator, ANestedProductTakesATemporary) {
  const Report report = evaluate("return (a @ A) @ B + c @ C");
  EXPECT_EQ(kernels(report), Kernels(3, "blas"));
  EXPECT_NE(report.steps[0].output, report.steps[1].output);
}

TEST(Evaluator, ADestinationThatIsAnOperandIsNotWrittenWhileItIsRead) {
  EXPECT_EQ(kernels(evaluate("a += a @ A\n    return a")), (Kernels{"blas", "copy"}));
}

}  // namespace
}  // namespace stillrun::testing
