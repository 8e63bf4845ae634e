#include <gtest/gtest.h>

#include "ops/tensor/decline.h"
#include "ops/tensor/layout.h"

namespace stillrun {
namespace {

TensorView matrix() {
  return {contiguous_spec(c10::kFloat, {4, 6}), 0};
}

TEST(TensorView, ViewsMoveOnlyOffsetsAndStrides) {
  const TensorView view = matrix().narrow(1, 2, 3).transpose(0, 1).select(0, 1);
  EXPECT_EQ(view.shape, Shape{4});
  EXPECT_EQ(view.offset, 3);
  EXPECT_EQ(view.stride(0), 6);
  EXPECT_EQ(view.span_bytes(), 19 * 4);
  EXPECT_FALSE(view.is_dense());
}

TEST(TensorView, RankZeroHasOneElementAndEmptyHasNoBytes) {
  EXPECT_EQ(contiguous_spec(c10::kDouble, {}).span_bytes(), 8);
  EXPECT_EQ(matrix().narrow(0, 4, 0).span_bytes(), 0);
}

TEST(TensorView, ReshapesOnlyWhereStridesCan) {
  EXPECT_EQ(matrix().reshape({2, 12}).value_or(TensorView()).strides, (Dims{12, 1}));
  EXPECT_FALSE(matrix().transpose(0, 1).reshape({24}));
  EXPECT_THROW(matrix().expand({4, 5}), ops::Declined);
}

TEST(TensorView, FollowsItsBaseToASliceOfALargerTensor) {
  const TensorView slice = TensorView{contiguous_spec(c10::kFloat, {4, 10}), 1}.narrow(1, 3, 6);
  EXPECT_EQ(relocate(matrix().select(1, 2), matrix(), slice), slice.select(1, 2));
  EXPECT_FALSE(relocate(matrix().reshape({24}).value_or(TensorView()), matrix(), slice));
}

TEST(TensorView, IsReindexedWithTheMemoryThatItIsPairedWith) {
  const TensorView bias = TensorView{contiguous_spec(c10::kFloat, {6}), 1}.expand({4, 6});
  EXPECT_EQ(reindex(bias, matrix(), contiguous_spec(c10::kFloat, {2, 2, 6})), bias.select(0, 0).expand({2, 2, 6}));
  EXPECT_FALSE(reindex(bias, matrix(), contiguous_spec(c10::kFloat, {24})));
}

}  // namespace
}  // namespace stillrun
