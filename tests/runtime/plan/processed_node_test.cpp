#include "runtime/plan/processed_node.h"

#include <gtest/gtest.h>

#include <numeric>

namespace stillrun {
namespace {

/// Sums its inputs, which are ints.
class Sum final : public kernels::Kernel {
 public:
  explicit Sum(size_t count) : count_(count) {}

  void run(const kernels::Operands& operands) const override {
    for (size_t i = 0; i < count_; ++i) {
      *static_cast<int*>(operands.outputs[0]) += *static_cast<int*>(operands.inputs[i]);
    }
  }
  std::string_view name() const override { return "sum"; }

 private:
  size_t count_;
};

class ProcessedNodeTest : public testing::TestWithParam<size_t> {};

TEST_P(ProcessedNodeTest, ACopyKeepsItsInputsAndPassesThemToTheKernel) {
  const size_t count = GetParam();
  std::vector<int> numbers(count + 2);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<void*> values(count + 3);
  std::ranges::transform(numbers, values.begin(), [](int& number) { return &number; });
  std::vector<ValueIndex> indices(count);
  std::iota(indices.rbegin(), indices.rend(), 1);
  std::vector<ValueIndex> wide;
  wide.reserve(count);

  const Sum kernel(count);
  const std::vector<ProcessedNode> nodes{{&kernel, {indices, wide}, to_value_index(count + 1), 1}};
  EXPECT_TRUE(std::ranges::equal(nodes[0].inputs.indices(), indices));
  EXPECT_EQ(wide.size(), count <= 5 ? 0 : count);

  std::vector<void*> gathered(count);
  nodes[0].run(values.data(), gathered.data(), nullptr);
  EXPECT_EQ(numbers.back(), static_cast<int>((count + 1) * (count + 2) / 2));
}

INSTANTIATE_TEST_SUITE_P(Inputs, ProcessedNodeTest, testing::Values(0, 5, 6, 300));

TEST(ProcessedNodeInputs, AnIndexNeverWraps) {
  EXPECT_EQ(to_value_index(65535), 65535);
  EXPECT_THROW(to_value_index(65536), c10::Error);
}

}  // namespace
}  // namespace stillrun
