#include "ops/kernels/rows/on_rows.h"

#include <algorithm>
#include <array>

#include "ops/kernels/integers.h"
#include "ops/kernels/parallel.h"

namespace stillrun::kernels {
namespace {

class OnRowsKernel final : public Kernel {
 public:
  OnRowsKernel(OnRows work, Target target)
      : work_(std::move(work)),
        tasks_(task_count(target, rows(), work_.cycles)),
        has_derived_input_(packing() && packing()->panels && packing()->derived_bytes > 0) {
    for (const OnRows::Piece& piece : work_.pieces) {
      task_bytes_ = greater(task_bytes_, round_up(static_cast<int64_t>(piece.kernel->scratch_bytes()), 64));
    }
  }

  std::string_view name() const override { return work_.takes_the_dead ? "fill_dead_rows" : work_.whole->name(); }
  bool skips_rows() const override { return work_.whole->skips_rows() || !work_.pieces.empty(); }
  size_t scratch_bytes() const override { return std::max<size_t>(work_.whole->scratch_bytes(), tasks_ * task_bytes_); }
  std::optional<Packing> packing() const override { return work_.whole->packing(); }
  void derive(const float* constant, float* derived) const override { work_.whole->derive(constant, derived); }

  void run(const Operands& operands) const override {
    const auto* list = static_cast<const int32_t*>(operands.inputs[work_.inputs]);
    const std::span live(list + 1, list[0]);
    const int64_t count = work_.takes_the_dead ? rows() - std::ssize(live) : std::ssize(live);
    if (count == 0) {
      return;
    }
    if (count < rows() && !work_.pieces.empty()) {
      return run_pieces(operands, live);
    }
    std::array<void*, kMostRowOperands + 1> inputs;
    std::copy_n(operands.inputs, work_.inputs, inputs.begin());
    inputs[work_.inputs] = has_derived_input_ ? operands.inputs[work_.inputs + 1] : nullptr;
    work_.whole->run({inputs.data(), operands.outputs, operands.scratch, operands.headers,
                      count < rows() ? std::optional(live) : std::nullopt});
  }

 private:
  int64_t rows() const { return work_.texts * work_.length; }

  void run_pieces(const Operands& operands, std::span<const int32_t> live) const {
    const int64_t count = std::ssize(live);
    for_each_task(tasks_, work_.takes_the_dead ? count + 1 : count, [&](int task, int64_t begin, int64_t end) {
      std::byte* const scratch = operands.scratch + task * task_bytes_;
      const auto run = [&](int64_t first, int64_t last) { run_range(operands, first, last, scratch); };
      if (!work_.takes_the_dead) {
        return for_each_range(live.subspan(begin, end - begin), run);
      }
      for (int64_t gap = begin; gap < end; ++gap) {
        run(gap == 0 ? 0 : live[gap - 1] + 1, gap == count ? rows() : live[gap]);
      }
    });
  }

  void run_range(const Operands& operands, int64_t row, int64_t end, std::byte* scratch) const {
    while (row < end) {
      const int64_t text = row / work_.length, place = row % work_.length;
      const int64_t most = lesser(end - row, work_.length - place);
      const OnRows::Piece& piece =
          *std::ranges::find_if(work_.pieces, [&](const auto& one) { return one.rows <= most; });
      std::array<void*, kMostRowOperands> all;
      for (size_t i = 0; i < work_.strides.size(); ++i) {
        void* first = i < work_.inputs ? operands.inputs[i] : operands.outputs[i - work_.inputs];
        all[i] = static_cast<std::byte*>(first) + text * work_.strides[i].text + place * work_.strides[i].row;
      }
      piece.kernel->run({all.data(), all.data() + work_.inputs, scratch});
      row += piece.rows;
    }
  }

  OnRows work_;
  int tasks_;
  bool has_derived_input_;
  int64_t task_bytes_ = 0;
};

}  // namespace

KernelPtr make_kernel(OnRows work, Target target) {
  return std::make_unique<OnRowsKernel>(std::move(work), target);
}

}  // namespace stillrun::kernels
