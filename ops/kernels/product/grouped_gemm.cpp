#include "ops/kernels/product/grouped_gemm.h"

#include <c10/util/Exception.h>

#include <algorithm>

#include "ops/kernels/formats/panel_reader.h"
#include "ops/kernels/parallel.h"

namespace stillrun::kernels {
namespace {

class GroupedGemmKernel final : public Kernel {
 public:
  GroupedGemmKernel(const GroupedGemm& work, Target target)
      : work_(work),
        tiles_(loops_for<TileLoops>(target.isa)),
        reader_(work.matrices, work.encoding, target.isa),
        groups_(work.matrices.groups * work.matrices.height),
        block_columns_(tiles_.width[kTileRows]),
        blocks_(ceil_div(work.matrices.columns, block_columns_)),
        tasks_(task_count(target, blocks_,
                          static_cast<double>(work.rows + 4) *
                              static_cast<double>(work.matrices.columns * work.matrices.inputs) / (2 * tiles_.lanes))) {
  }

  std::string_view name() const override { return "grouped_gemm"; }

  std::optional<Packing> packing() const override { return reader_.packing(); }

  size_t scratch_bytes() const override { return tasks_ * task_floats() * sizeof(float); }

  void run(const Operands& operands) const override {
    const auto* ends = static_cast<const int32_t*>(operands.inputs[2]);
    for (int64_t group = 0; group < groups_; ++group) {
      TORCH_CHECK(ends[group] >= (group == 0 ? 0 : ends[group - 1]) && ends[group] <= work_.rows,
                  "stillrun: offs must rise from 0 to at most ", work_.rows, ", the number of rows, but item ", group,
                  " is ", ends[group], ".");
    }
    // Groups differ in size, so the tasks share the columns of each.
    for_each_task(tasks_, blocks_, [&](int task, int64_t begin, int64_t end) {
      float* scratch = reinterpret_cast<float*>(operands.scratch) + task * task_floats();
      for (int64_t group = 0; group < groups_; ++group) {
        multiply(operands, group, group == 0 ? 0 : ends[group - 1], ends[group], begin, end, scratch);
      }
    });
    for (int64_t row = ends[groups_ - 1]; row < work_.rows; ++row) {
      std::fill_n(static_cast<float*>(operands.outputs[0]) + row * work_.out_stride, work_.matrices.columns, 0.0F);
    }
  }

 private:
  int64_t task_floats() const { return reader_.scratch_floats(block_columns_, work_.matrices.inputs); }

  void multiply(const Operands& operands, int64_t group, int64_t first_row, int64_t last_row, int64_t begin,
                int64_t end, float* scratch) const {
    const PanelLayout& layout = work_.matrices;
    const Matrix rows{static_cast<const float*>(operands.inputs[0]) + first_row * work_.row_stride,
                      last_row - first_row, layout.inputs, work_.row_stride, 1};
    PanelReader::Block part{.depth = layout.inputs};
    (layout.groups > 1 ? part.group : part.k) = layout.groups > 1 ? group : group * reader_.parts().tap_depth;
    float* out = static_cast<float*>(operands.outputs[0]) + first_row * work_.out_stride;
    for (int64_t block = begin; block < end && rows.rows > 0; ++block) {
      part.column = block * block_columns_;
      part.columns = lesser(block_columns_, layout.columns - part.column);
      const PanelView own = reader_.read(static_cast<const float*>(operands.inputs[1]), part, scratch);
      multiply_strips(tiles_, rows, own, {out + part.column, part.columns, work_.out_stride},
                      block + 1 < end && !reader_.widens() ? own.data + part.columns * layout.depth() : nullptr);
    }
  }

  GroupedGemm work_;
  const TileLoops& tiles_;
  PanelReader reader_;
  int64_t groups_, block_columns_, blocks_;
  int tasks_;
};

}  // namespace

PanelLayout grouped_panels(const Dims& sizes, const Dims& strides) {
  PanelLayout layout{.columns = sizes[2],
                     .inputs = sizes[1],
                     .column_stride = strides[2],
                     .y_stride = strides[0],
                     .input_stride = strides[1]};
  (strides[0] == sizes[2] * strides[2] ? layout.groups : layout.height) = sizes[0];
  return layout.canonical();
}

KernelPtr make_kernel(const GroupedGemm& work, Target target) {
  return std::make_unique<GroupedGemmKernel>(work, target);
}

}  // namespace stillrun::kernels
