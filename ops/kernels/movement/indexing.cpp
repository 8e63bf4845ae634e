#include "ops/kernels/movement/indexing.h"

#include <c10/util/Exception.h>

#include <array>

#include "ops/kernels/integers.h"
#include "ops/kernels/loop_nest.h"
#include "ops/kernels/movement/movement.h"
#include "ops/kernels/movement/movement_loops.h"
#include "ops/kernels/parallel.h"

namespace stillrun::kernels {
namespace {

enum Operand : size_t { kTable, kDense, kFirstIndex };

/// The positions that are worked out at a time.
constexpr int64_t kBatch = 256;

const Dims& addressed_strides(const Indexing& work) {
  return work.mode == Indexing::Mode::Read ? work.table_strides : work.new_table_strides;
}

LoopNest loops_of(const Indexing& work) {
  Dims table_strides;
  for (const int64_t axis : work.table_axes) {
    table_strides.push_back(axis < 0 ? 0 : addressed_strides(work)[axis]);
  }
  c10::SmallVector<const int64_t*, 6> strides{table_strides.data(), work.dense_strides.data()};
  for (const Indexing::Index& index : work.indices) {
    strides.push_back(index.strides.data());
  }
  LoopNest loops(work.sizes, strides);
  if (work.mode == Indexing::Mode::Read) {
    loops.sort_by(kDense);
  }
  loops.coalesce();
  return loops;
}

/// Takes the loop, if any, along which one position serves adjacent elements on both sides. Gives their number.
int64_t take_run(LoopNest& nest) {
  const auto loops = nest.loops();
  const auto found = std::ranges::find_if(loops, [](const LoopNest::Loop& loop) {
    return loop.strides[kTable] == 1 && loop.strides[kDense] == 1 &&
           std::all_of(loop.strides.begin() + kFirstIndex, loop.strides.end(), std::logical_not());
  });
  return found == loops.end() ? 1 : nest.take(found - loops.begin()).size;
}

class IndexingKernel final : public Kernel {
 public:
  IndexingKernel(const Indexing& work, Target target)
      : work_(work),
        lines_(loops_of(work)),
        run_(take_run(lines_)),
        line_(lines_.take_innermost()),
        batches_per_line_(ceil_div(line_.size, kBatch)),
        move_(loops_for<MovementLoops>(target.isa).move_runs[static_cast<int>(work.mode)]) {
    if (work.mode == Indexing::Mode::Read) {
      const double cycles_per_run = 4 + static_cast<double>(run_) / 4;
      tasks_ = task_count(target, batches(), static_cast<double>(lines_.iterations() * line_.size) * cycles_per_run);
    } else {
      copy_ =
          make_kernel(Copy{work.table_sizes, work.table_strides, work.new_table_strides, work.element_bytes}, target);
    }
  }

  std::string_view name() const override { return copy_ ? "scatter" : "index"; }

  void run(const Operands& operands) const override {
    if (!copy_) {
      for_each_task(tasks_, batches(), [&](int /*task*/, int64_t begin, int64_t end) {
        for_each_batch(operands, operands.inputs[kTable], operands.outputs[0], begin, end, move_);
      });
      return;
    }
    for_each_batch(operands, operands.outputs[0], operands.inputs[kDense], 0, batches(), [](const Runs& /*runs*/) {});
    if (operands.inputs[kTable] != operands.outputs[0]) {
      copy_->run(operands);
    }
    for_each_batch(operands, operands.outputs[0], operands.inputs[kDense], 0, batches(), move_);
  }

 private:
  int64_t batches() const { return lines_.iterations() * batches_per_line_; }

  void for_each_batch(const Operands& operands, void* table, void* dense, int64_t begin, int64_t end,
                      void (*move)(const Runs&)) const {
    const int64_t bytes = work_.element_bytes;
    std::array<int64_t, kBatch> offsets;
    for (int64_t batch = begin; batch < end; ++batch) {
      const int64_t line = batch / batches_per_line_, first = batch % batches_per_line_ * kBatch;
      const auto start = [&](size_t operand) { return lines_.offset(line, operand) + first * line_.strides[operand]; };
      const std::span part(offsets.data(), lesser(kBatch, line_.size - first));
      for (int64_t i = 0, step = line_.strides[kTable] * bytes; i < std::ssize(part); ++i) {
        part[i] = i * step;
      }
      for (size_t i = 0; i < work_.indices.size(); ++i) {
        const size_t operand = kFirstIndex + i;
        const void* indices = operands.inputs[operand];
        work_.indices[i].is_narrow ? add_positions(static_cast<const int32_t*>(indices) + start(operand), i, part)
                                   : add_positions(static_cast<const int64_t*>(indices) + start(operand), i, part);
      }
      move({.table = static_cast<char*>(table) + start(kTable) * bytes,
            .offsets = part.data(),
            .dense = static_cast<char*>(dense) + start(kDense) * bytes,
            .dense_step = line_.strides[kDense] * bytes,
            .count = std::ssize(part),
            .bytes = run_ * bytes});
    }
  }

  template <class Integer>
  void add_positions(const Integer* indices, size_t which, std::span<int64_t> offsets) const {
    const int64_t axis = work_.indices[which].axis, size = work_.table_sizes[axis];
    const int64_t step = line_.strides[kFirstIndex + which],
                  stride = addressed_strides(work_)[axis] * work_.element_bytes;
    const int64_t least = work_.convention == Indexing::Convention::Python ? -size : 0;
    for (int64_t i = 0; i < std::ssize(offsets); ++i) {
      const int64_t index = indices[i * step];
      if (index < least || index >= size) [[unlikely]] {
        refuse(index, axis);
      }
      offsets[i] += (index < 0 ? index + size : index) * stride;
    }
  }

  [[noreturn]] void refuse(int64_t index, int64_t axis) const {
    const std::string message =
        c10::str("index ", index, " is out of bounds for dimension ", axis, " with size ", work_.table_sizes[axis]);
    TORCH_CHECK_INDEX(work_.convention == Indexing::Convention::Gather, message);
    C10_THROW_ERROR(Error, message);
  }

  Indexing work_;
  LoopNest lines_;
  int64_t run_;
  LoopNest::Loop line_;
  int64_t batches_per_line_;
  void (*move_)(const Runs&);
  KernelPtr copy_;  // Of the old table to the new, for a write.
  int tasks_ = 1;
};

}  // namespace

KernelPtr make_kernel(const Indexing& work, Target target) {
  return std::make_unique<IndexingKernel>(work, target);
}

}  // namespace stillrun::kernels
