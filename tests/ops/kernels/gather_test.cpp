#include "ops/kernels/movement/movement.h"
#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

at::Tensor sum_bags(const at::Tensor& table, const std::vector<int64_t>& indices, const std::vector<int64_t>& starts) {
  const int64_t width = table.size(1);
  const Gather work{.rows = table.size(0),
                    .width = width,
                    .row_stride = width,
                    .indices = std::ssize(indices),
                    .bags = std::ssize(starts),
                    .bag_size = 0,
                    .out_stride = width};
  const at::Tensor out = random({work.bags, width});
  Call(make_kernel(work, {}), {table, guarded(at::tensor(indices)), guarded(at::tensor(starts))}, {out}).run();
  return out;
}

TEST(Gather, RejectsAnIndexOutsideTheTable) {
  EXPECT_THROW(sum_bags(random({4, 3}), {0, 4}, {0}), c10::IndexError);
  EXPECT_THROW(sum_bags(random({4, 3}), {-1, 0}, {0}), c10::IndexError);
}

TEST(Gather, RejectsStartsThatDoNotRiseFromZero) {
  EXPECT_THROW(sum_bags(random({4, 3}), {0, 1}, {1}), c10::Error);
  EXPECT_THROW(sum_bags(random({4, 3}), {0, 1}, {0, 2, 1}), c10::Error);
  EXPECT_THROW(sum_bags(random({4, 3}), {0, 1}, {0, 3}), c10::Error);
}

TEST(Gather, ReadsRowsOfAPackedTable) {
  const at::Tensor table = random({37, 5}), indices = at::tensor(std::vector<int64_t>{36, 0, 15, 16}),
                   out = random({4, 5});
  const Gather work{
      .rows = 37, .width = 5, .row_stride = 5, .indices = 4, .bags = 4, .out_stride = 5, .panels = Encoding()};
  Call(make_kernel(work, {}), {table, guarded(indices), at::Tensor()}, {out}).run();
  EXPECT_TRUE(out.equal(table.index_select(0, indices)));
}

TEST(Gather, ALastBagMayBeEmpty) {
  EXPECT_TRUE(sum_bags(random({4, 3}), {0, 1}, {0, 2})[1].equal(at::zeros({3})));
}

TEST(Gather, ABagOfOneKeepsTheSignOfZero) {
  EXPECT_TRUE(sum_bags(random({4, 3}).fill_(-0.0), {2}, {0}).signbit().all().item<bool>());
}

}  // namespace
}  // namespace stillrun::kernels::testing
