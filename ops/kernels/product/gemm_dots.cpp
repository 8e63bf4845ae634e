#include <algorithm>

#include "ops/kernels/integers.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/product/dot.h"
#include "ops/kernels/product/gemm_kernels.h"

namespace stillrun::kernels {
namespace {

using enum GemmLoops::Operand;

// The floats of a run of dot products stay in L1 or L2 for the one or two runs that read them again.
constexpr int64_t kRunFloats = 16 * 1024;

class DotGemm final : public Kernel {
 public:
  DotGemm(GemmLoops loops, const Gemm& work, Target target)
      : dots_(loops_for<DotLoops>(target.isa).dots),
        finish_(make_finish(work.epilogue, target.isa)),
        source_{nullptr, loops.depth, loops.columns.size, loops.b_depth_stride, loops.columns.strides[kB]},
        is_packed_(work.constant_b),
        batch_(std::move(loops.batch)),
        along_(std::move(loops.rows)),
        across_(std::move(loops.columns)) {
    if (is_packed_) {
      across_.strides[kB] = loops.depth;
    }
    if (along_.size < across_.size) {
      std::swap(along_, across_);
    }
    if (along_.size == 1) {
      along_ = batch_.take_innermost();
    }
    run_length_ = std::max<int64_t>(kLineFloats, kRunFloats / loops.depth);
    runs_ = ceil_div(along_.size, run_length_);
    items_ = batch_.iterations() * runs_;
    const auto outputs = static_cast<double>(batch_.iterations() * along_.size * across_.size);
    tasks_ = task_count(target, items_, outputs * (10 + static_cast<double>(loops.depth) / 4));
  }

  std::string_view name() const override { return is_packed_ ? "packed_gemm" : "gemm"; }

  std::optional<Packing> packing() const override {
    if (!is_packed_) {
      return std::nullopt;
    }
    return Packing{.derived_bytes = source_.rows * source_.columns * sizeof(float),
                   .derived_format = {'C', source_.rows, source_.columns, source_.row_stride, source_.column_stride}};
  }

  /// One column after another.
  void derive(const float* source, float* packed) const override {
    for (int64_t column = 0; column < source_.columns; ++column) {
      for (int64_t k = 0; k < source_.rows; ++k) {
        *packed++ = source[k * source_.row_stride + column * source_.column_stride];
      }
    }
  }

  void run(const Operands& operands) const override {
    for_each_task(tasks_, items_, [&](int, int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t matrix = runs_ == 1 ? item : item / runs_;
        for (int64_t line = 0; line < across_.size; ++line) {
          run_dots(operands, matrix, line, (item - matrix * runs_) * run_length_);
        }
      }
    });
  }

 private:
  void run_dots(const Operands& operands, int64_t matrix, int64_t line, int64_t first) const {
    const auto walk = [&]<class Float>(Float* data, size_t operand) -> Strided<Float> {
      if (data == nullptr) {
        return {};
      }
      const int64_t stride = along_.strides[operand];
      return {data + batch_.offset(matrix, operand) + line * across_.strides[operand] + first * stride, stride};
    };
    const EpilogueOperands call(operands);
    dots_({.count = std::min(run_length_, along_.size - first),
           .depth = source_.rows,
           .a = walk(call.left, kA),
           .b = walk(call.right, kB),
           .out = walk(call.out, kOut),
           .finish = &finish_,
           .scale = walk(call.scale, kColumn),
           .bias = walk(call.bias, kColumn),
           .addend = walk(call.addend, kAddend)});
  }

  void (*dots_)(const Dots&);
  Finish finish_;
  Matrix source_;
  bool is_packed_;
  LoopNest batch_;
  LoopNest::Loop along_, across_;  ///< The long and the short side of the output.
  int64_t run_length_, runs_, items_;
  int tasks_;
};

}  // namespace

KernelPtr make_dot_gemm(GemmLoops loops, const Gemm& work, Target target) {
  return std::make_unique<DotGemm>(std::move(loops), work, target);
}

}  // namespace stillrun::kernels
