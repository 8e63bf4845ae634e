#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

/// The bytes from the first element to the last, with those of the elements cleared.
at::Tensor gaps(const at::Tensor& tensor) {
  int64_t extent = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    extent += (tensor.size(d) - 1) * tensor.stride(d);
  }
  at::Tensor memory = tensor.as_strided({extent}, {1}).view(at::kByte).clone();
  memory.view(tensor.scalar_type()).as_strided(tensor.sizes(), tensor.strides()).zero_();
  return memory;
}

void check(const Case& of, Target target) {
  SCOPED_TRACE(of.name + ", " + describe(target));
  at::manual_seed(0);
  const Problem problem = of.build();
  const Tensors expected = problem.eager();
  Tensors gaps_before;
  for (const at::Tensor& output : problem.outputs) {
    gaps_before.push_back(gaps(output));
  }

  Call(problem.make(target), problem.inputs, problem.outputs).run();

  for (size_t i = 0; i < problem.outputs.size(); ++i) {
    const auto real = [](const at::Tensor& x) { return x.is_complex() ? at::view_as_real(x) : x; };
    EXPECT_TRUE(close(real(problem.outputs[i]), real(expected[i]), problem.tolerance)) << "in output " << i;
    EXPECT_TRUE(gaps(problem.outputs[i]).equal(gaps_before[i])) << "wrote between the elements of output " << i;
  }
}

class KernelCases : public ::testing::TestWithParam<std::string> {};

TEST_P(KernelCases, EqualEager) {
  int checked = 0;
  for (const Case& of : cases()) {
    if (of.name.starts_with(GetParam() + "/")) {
      for (const Target target : targets()) {
        check(of, target);
      }
      ++checked;
    }
  }
  EXPECT_GT(checked, 0);
}

INSTANTIATE_TEST_SUITE_P(, KernelCases,
                         ::testing::Values("attention", "copy", "elementwise", "gather", "gemm", "group_moments",
                                           "grouped_gemm", "indexing", "reduce", "resampling"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace stillrun::kernels::testing
