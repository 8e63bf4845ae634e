#include <c10/util/Exception.h>

#include "ops/kernels/formats/panel_reader.h"
#include "ops/kernels/movement/movement.h"
#include "ops/kernels/movement/movement_loops.h"
#include "ops/kernels/parallel.h"

namespace stillrun::kernels {
namespace {

template <class Index>
class GatherKernel final : public Kernel {
 public:
  GatherKernel(const Gather& work, Target target, GatherLoop loop)
      : work_(work),
        loop_(loop),
        tasks_(task_count(target, work.bags,
                          static_cast<double>(work.indices) * (8 + static_cast<double>(work.width) / 2))) {
    if (work.panels) {
      reader_.emplace(PanelLayout::of_matrix(work.width, work.rows, 1, work.row_stride), *work.panels, target.isa);
      task_floats_ = reader_->scratch_floats(kPanelColumns, kPiece);
    }
  }

  std::string_view name() const override { return "gather"; }

  std::optional<Packing> packing() const override {
    return reader_ ? std::optional(reader_->packing(0)) : std::nullopt;
  }

  size_t scratch_bytes() const override { return tasks_ * task_floats_ * sizeof(float); }

  void run(const Operands& operands) const override {
    const auto* indices = static_cast<const Index*>(operands.inputs[1]);
    const auto* starts = work_.bag_size == 0 ? static_cast<const Index*>(operands.inputs[2]) : nullptr;
    if (starts != nullptr) {
      check_starts(starts);
    }
    check_indices(indices);
    const Bags bags{.table = static_cast<const float*>(operands.inputs[0]),
                    .indices = indices,
                    .starts = starts,
                    .out = static_cast<float*>(operands.outputs[0]),
                    .width = work_.width,
                    .row_stride = work_.row_stride,
                    .out_stride = work_.out_stride,
                    .index_count = work_.indices,
                    .bag_count = work_.bags,
                    .bag_size = work_.bag_size,
                    .is_mean = work_.kind == Gather::Kind::Mean};
    for_each_task(tasks_, work_.bags, [&](int task, int64_t begin, int64_t end) {
      float* scratch = reinterpret_cast<float*>(operands.scratch) + task * task_floats_;
      reader_ ? unpack_rows(*reader_, bags, begin, end, scratch) : loop_(bags, begin, end);
    });
  }

 private:
  static constexpr int64_t kPiece = 256;  // So many steps of a widened panel stay in L1.

  static void unpack_rows(const PanelReader& reader, const Bags& bags, int64_t begin, int64_t end, float* scratch) {
    for (int64_t bag = begin; bag < end; ++bag) {
      const int64_t row = static_cast<const Index*>(bags.indices)[bag], lane = row % kPanelColumns;
      for (int64_t first = 0; first < bags.width; first += kPiece) {
        const int64_t count = lesser(kPiece, bags.width - first);
        const float* steps = reader.read(bags.table, {0, row - lane, 1, first, count}, scratch).data + lane;
        for (int64_t k = 0; k < count; ++k) {
          bags.out[bag * bags.out_stride + first + k] = steps[k * kPanelColumns];
        }
      }
    }
  }

  void check_indices(const Index* indices) const {
    for (int64_t i = 0; i < work_.indices; ++i) {
      TORCH_CHECK_INDEX(indices[i] >= 0 && indices[i] < work_.rows, "stillrun: index out of range: ", indices[i],
                        " at position ", i, ", for a table of ", work_.rows, " rows.");
    }
  }

  void check_starts(const Index* starts) const {
    for (int64_t bag = 0; bag < work_.bags; ++bag) {
      const bool rises = bag == 0 ? starts[0] == 0 : starts[bag] >= starts[bag - 1];
      TORCH_CHECK(rises && starts[bag] <= work_.indices, "stillrun: offsets must rise from 0 to at most ",
                  work_.indices, ", the number of indices, but offset ", bag, " is ", starts[bag], ".");
    }
  }

  Gather work_;
  GatherLoop loop_;
  int tasks_;
  std::optional<PanelReader> reader_;
  int64_t task_floats_ = 0;
};

}  // namespace

KernelPtr make_kernel(const Gather& work, Target target) {
  const auto& loops = loops_for<MovementLoops>(target.isa);
  if (work.narrow_indices) {
    return std::make_unique<GatherKernel<int32_t>>(work, target, loops.gather_int32);
  }
  return std::make_unique<GatherKernel<int64_t>>(work, target, loops.gather_int64);
}

}  // namespace stillrun::kernels
