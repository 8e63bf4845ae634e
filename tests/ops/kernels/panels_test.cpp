#include "ops/kernels/product/tile.h"
#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

TEST(Panels, EveryInstructionSetPacksTheSameBytes) {
  for (const at::Tensor& matrix : {random({21, 37}), random({37, 21}).t()}) {
    const at::Tensor expected = at::constant_pad_nd(matrix, {0, 11}).reshape({21, 3, kPanelColumns}).transpose(0, 1);
    for (const Target target : targets()) {
      const at::Tensor packed = random({3, 21, kPanelColumns});
      loops_for<TileLoops>(target.isa)
          .pack({matrix.data_ptr<float>(), 21, 37, matrix.stride(0), matrix.stride(1)}, packed.data_ptr<float>(),
                packed.stride(0));
      EXPECT_TRUE(packed.equal(expected)) << describe(target);
    }
  }
}

TEST(Panels, UnpackingGivesTheFiltersBack) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    const at::Tensor filters = random({38, 5, 2, 3}).contiguous(format), back = at::zeros_like(filters);
    const PanelLayout layout{
        2, 19, 2, 3, 5, filters.stride(0), filters.stride(2), filters.stride(3), filters.stride(1)};
    const at::Tensor packed = random({PanelParts(layout, {}).floats});
    pack(layout, {}, Format::Float32, filters.data_ptr<float>(), packed.data_ptr<float>());
    unpack(layout, {}, packed.data_ptr<float>(), Format::Float32, back.data_ptr<float>());
    EXPECT_TRUE(layout.is_dense());
    EXPECT_TRUE(back.equal(filters));
  }
  EXPECT_FALSE(PanelLayout::of_matrix(4, 5, 1, 6).is_dense());
}

}  // namespace
}  // namespace stillrun::kernels::testing
