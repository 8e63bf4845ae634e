#include "ops/tensor/shape.h"

#include <c10/util/StringUtil.h>
#include <gtest/gtest.h>

#include "ops/tensor/decline.h"

namespace stillrun {
namespace {

bool is_inline(const Shape& shape) {
  const auto* start = reinterpret_cast<const std::byte*>(&shape);
  const auto* sizes = reinterpret_cast<const std::byte*>(shape.dims().data());
  return sizes >= start && sizes < start + sizeof(Shape);
}

TEST(Shape, CountsElements) {
  EXPECT_EQ(Shape().numel(), 1);
  EXPECT_EQ((Shape{3, 0, 5}).numel(), 0);
  EXPECT_EQ((Shape{1 << 20, 1 << 20, 3}).numel(), int64_t{3} << 40);
}

TEST(Shape, IsInlineUpToRankFiveAndWorksBeyond) {
  EXPECT_TRUE(is_inline(Shape{1, 2, 3, 4, 5}));
  const Shape large{1, 2, 3, 4, 5, 6, 7};
  EXPECT_FALSE(is_inline(large));
  EXPECT_EQ(large.numel(), 5040);
}

TEST(Shape, CountsNegativeAxesFromTheEnd) {
  const Shape shape{2, 3, 4};
  EXPECT_EQ(shape[-1], 4);
  EXPECT_EQ(shape.axis(-3), 0);
  EXPECT_THROW(shape[3], ops::Declined);
  EXPECT_THROW(shape[-4], ops::Declined);
  EXPECT_THROW(Shape()[0], ops::Declined);
}

TEST(Shape, RefusesNegativeSizesAndOverflow) {
  EXPECT_THROW((Shape{2, -1}), ops::Declined);
  EXPECT_THROW((Shape{int64_t{1} << 32, int64_t{1} << 31}), ops::Declined);
}

TEST(Shape, ComparesPrintsAndBroadcasts) {
  EXPECT_NE((Shape{2, 3}), (Shape{3, 2}));
  EXPECT_EQ(c10::str(Shape{2, 3}), "[2, 3]");
  EXPECT_EQ(broadcast({3, 1}, {2, 1, 0}), (Shape{2, 3, 0}));
  EXPECT_EQ(broadcast({3}, {2}), std::nullopt);
}

}  // namespace
}  // namespace stillrun
