#include <algorithm>
#include <array>
#include <bit>

#include "ops/kernels/integers.h"
#include "ops/kernels/loop_nest.h"
#include "ops/kernels/movement/movement.h"
#include "ops/kernels/movement/movement_loops.h"
#include "ops/kernels/parallel.h"

namespace stillrun::kernels {
namespace {

enum Operand : size_t { kIn, kOut };

// A patch is the unit of work for the threads. A transposed one is square, so both sides use whole lines from L1.
constexpr int64_t kPatchElements = 16 * 1024;
constexpr int64_t kTransposedSide = 64;

/// Copies a nest of planes, patch by patch. The columns are the output's densest dimension.
class CopyKernel final : public Kernel {
 public:
  CopyKernel(const Copy& work, Target target)
      : planes_(work.sizes, std::array{work.in_strides.data(), work.out_strides.data()}), bytes_(work.element_bytes) {
    planes_.sort_by(kOut);
    planes_.coalesce();
    columns_ = planes_.take_innermost();
    const auto rest = planes_.loops();
    const auto dense = std::ranges::find_if(rest, [](const auto& loop) { return loop.strides[kIn] == 1; });
    const bool transposes = columns_.strides[kIn] > 1 && dense != rest.end();
    rows_ = transposes ? planes_.take(dense - rest.begin()) : planes_.take_innermost();

    const auto& loops = loops_for<MovementLoops>(target.isa);
    if (columns_.strides[kIn] == 1 && columns_.strides[kOut] == 1) {
      loop_ = loops.copy_runs;
    } else if (transposes && columns_.strides[kOut] == 1 && bytes_ == sizeof(float)) {
      loop_ = loops.transpose;
    } else {
      loop_ = loops.copy_strided[std::countr_zero(static_cast<unsigned>(bytes_ | 16))];
    }

    patch_columns_ = std::min(columns_.size, transposes ? kTransposedSide : kPatchElements);
    patch_rows_ = transposes ? kTransposedSide : kPatchElements / patch_columns_;
    patches_across_ = ceil_div(columns_.size, patch_columns_);
    patches_down_ = ceil_div(rows_.size, patch_rows_);
    patches_ = planes_.iterations() * patches_down_ * patches_across_;
    tasks_ = task_count(target, patches_, static_cast<double>(planes_.iterations() * rows_.size * columns_.size) / 2);
  }

  std::string_view name() const override { return "copy"; }

  void run(const Operands& operands) const override {
    for_each_task(tasks_, patches_, [&](int, int64_t begin, int64_t end) {
      for (int64_t patch = begin; patch < end; ++patch) {
        const int64_t band = patches_across_ == 1 ? patch : patch / patches_across_;
        const int64_t plane = patches_down_ == 1 ? band : band / patches_down_;
        const int64_t row = (band - plane * patches_down_) * patch_rows_;
        const int64_t column = (patch - band * patches_across_) * patch_columns_;
        const auto offset = [&](Operand side) {
          return (planes_.offset(plane, side) + row * rows_.strides[side] + column * columns_.strides[side]) * bytes_;
        };
        loop_({.in = static_cast<const char*>(operands.inputs[0]) + offset(kIn),
               .out = static_cast<char*>(operands.outputs[0]) + offset(kOut),
               .rows = std::min(patch_rows_, rows_.size - row),
               .columns = std::min(patch_columns_, columns_.size - column),
               .in_row_stride = rows_.strides[kIn] * bytes_,
               .in_column_stride = columns_.strides[kIn] * bytes_,
               .out_row_stride = rows_.strides[kOut] * bytes_,
               .out_column_stride = columns_.strides[kOut] * bytes_});
      }
    });
  }

 private:
  LoopNest planes_;
  LoopNest::Loop rows_, columns_;
  int64_t bytes_;
  CopyLoop loop_;
  int64_t patch_rows_, patch_columns_;
  int64_t patches_across_, patches_down_, patches_;
  int tasks_;
};

}  // namespace

KernelPtr make_kernel(const Copy& work, Target target) {
  return std::make_unique<CopyKernel>(work, target);
}

}  // namespace stillrun::kernels
