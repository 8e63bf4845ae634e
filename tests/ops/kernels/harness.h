#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "ops/kernels/formats/packing.h"
#include "ops/kernels/product/epilogue.h"

namespace stillrun::kernels::testing {

/// Each instruction set that this processor has, on one thread, and then the best of them on three.
std::vector<Target> targets();
std::string describe(Target target);

Dims dims(at::IntArrayRef values);

/// A copy with the same strides whose last element ends at a page that faults. Any gaps hold NaN.
at::Tensor guarded(const at::Tensor& tensor);

/// A kernel with the memory for a call, all of it guarded, and with input 1 packed if the kernel asks for that.
class Call {
 public:
  /// An undefined input is passed as null. The tensors are used as they are, so pass them through `guarded`.
  Call(KernelPtr kernel, std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs, Recipe recipe = {});

  void run() const { kernel_->run({.inputs = inputs_.data(), .outputs = outputs_.data(), .scratch = scratch_}); }
  const Kernel& kernel() const { return *kernel_; }

 private:
  KernelPtr kernel_;
  std::vector<at::Tensor> owners_;
  std::vector<void*> inputs_, outputs_;
  std::byte* scratch_ = nullptr;
};

/// Equal NaNs and infinities, and otherwise an error of at most `tolerance` times the largest finite expected value.
::testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected, double tolerance = 1e-5);

}  // namespace stillrun::kernels::testing
