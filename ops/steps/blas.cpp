#include "ops/steps/blas.h"

#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>

#include <array>

#include "ops/steps/product.h"
#include "ops/tensor/header.h"

namespace stillrun::ops {
namespace {

/// `out = alpha * a @ b + beta * addend` by ATen's BLAS, straight into the destination.
class BlasKernel final : public kernels::Kernel {
 public:
  static constexpr size_t kHeaders = 4;

  BlasKernel(const Step& step, size_t first_header) : first_header_(first_header) {
    const Epilogue& epilogue = step.as<Product>()->epilogue;
    const TensorView& out = step.outputs[0];
    const TensorView& addend = step.inputs[kAddend];
    alpha_ = epilogue.alpha;
    beta_ = addend.present() ? epilogue.beta : 0;
    accumulates_ = !addend.present() || addend == out;
    views_ = {step.inputs[kLeft], step.inputs[kRight], accumulates_ ? out : addend, out};
    while (views_[kOut].rank() > 2 && (merge_batch_into_rows() || merge_batch_axes())) {
    }
  }

  void run(const kernels::Operands& operands) const override {
    void* const out = operands.outputs[0];
    const std::array<void*, kHeaders> data{operands.inputs[kLeft], operands.inputs[kRight],
                                           accumulates_ ? out : operands.inputs[kAddend], out};
    const int64_t outer_rank = std::max<int64_t>(views_[kOut].rank() - 3, 0);
    at::Tensor* const headers = operands.headers + first_header_;
    if (!headers[kOut].defined()) {
      for (size_t i = 0; i < kHeaders; ++i) {
        TensorView matrix = views_[i];
        for (int64_t axis = 0; axis < outer_rank; ++axis) {
          matrix = matrix.select(0, 0);
        }
        headers[i] = make_header(hollow_storage(matrix.span_bytes()), matrix);
      }
    }
    for (int64_t batch = 0; batch < views_[kOut].numel() / headers[kOut].numel(); ++batch) {
      for (size_t i = 0; i < kHeaders; ++i) {
        int64_t offset = 0;
        for (int64_t axis = outer_rank - 1, rest = batch; axis >= 0; rest /= views_[i].shape[axis--]) {
          offset += rest % views_[i].shape[axis] * views_[i].strides[axis];
        }
        point_at(headers[i], static_cast<std::byte*>(data[i]) + offset * views_[i].element_bytes());
      }
      const auto multiply = headers[kOut].dim() == 2 ? at::cpu::addmm_out : at::cpu::baddbmm_out;
      multiply(headers[kOut], headers[accumulates_ ? kOut : kSum], headers[kA], headers[kB], beta_, alpha_);
    }
  }

  std::string_view name() const override { return "blas"; }

 private:
  enum Operand : uint8_t { kA, kB, kSum, kOut };

  /// Joins `axis` with the next in each view but `except`, if the strides of all allow it.
  bool merge(int64_t axis, size_t except) {
    std::array<TensorView, kHeaders> merged = views_;
    for (size_t i = 0; i < kHeaders; ++i) {
      Dims sizes = views_[i].shape.dims();
      sizes[axis + 1] *= sizes[axis];
      sizes.erase(sizes.begin() + axis);
      const auto view = i == except ? views_[i].select(axis, 0) : views_[i].reshape(sizes);
      if (!view) {
        return false;
      }
      merged[i] = *view;
    }
    views_ = merged;
    return true;
  }

  bool merge_batch_into_rows() {
    const int64_t axis = views_[kOut].rank() - 3;
    return (views_[kB].shape[axis] == 1 || views_[kB].strides[axis] == 0) && merge(axis, kB);
  }

  bool merge_batch_axes() { return views_[kOut].rank() > 3 && merge(views_[kOut].rank() - 4, kHeaders); }

  std::array<TensorView, kHeaders> views_;
  double alpha_, beta_;
  bool accumulates_;
  size_t first_header_;
};

}  // namespace

kernels::KernelPtr make_blas_kernel(const Step& step, size_t& headers) {
  return std::make_unique<BlasKernel>(step, std::exchange(headers, headers + BlasKernel::kHeaders));
}

}  // namespace stillrun::ops
