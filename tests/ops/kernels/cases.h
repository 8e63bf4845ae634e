#pragma once

#include <functional>

#include "tests/ops/kernels/harness.h"

// The one list of kernel calls that is both checked and timed.
namespace stillrun::kernels::testing {

using Tensors = std::vector<at::Tensor>;

struct Problem {
  std::function<KernelPtr(Target)> make;
  Tensors inputs, outputs;  ///< Guarded.
  std::function<Tensors()> eager;
  double tolerance = 1e-5;
  double flops = 0;
};

struct Case {
  std::string name;
  std::function<Problem()> build;
  bool is_timed = false;
};

using Cases = std::vector<Case>;

void add_attention_cases(Cases& cases);
void add_elementwise_cases(Cases& cases);
void add_gemm_cases(Cases& cases);
void add_indexing_cases(Cases& cases);
void add_image_cases(Cases& cases);
void add_movement_cases(Cases& cases);
void add_reduce_cases(Cases& cases);

inline Cases cases() {
  Cases all;
  for (const auto add : {add_attention_cases, add_elementwise_cases, add_gemm_cases, add_image_cases,
                         add_indexing_cases, add_movement_cases, add_reduce_cases}) {
    add(all);
  }
  return all;
}

/// Random floats, with dimensions in memory in the order `layout` (by default as given) and `gap` between rows.
inline at::Tensor random(at::IntArrayRef sizes, std::vector<int64_t> layout = {}, int64_t gap = 0) {
  std::vector<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (auto i = std::ssize(sizes); i-- > 0;) {
    const int64_t d = layout.empty() ? i : layout[i];
    strides[d] = stride;
    stride = stride * sizes[d] + gap;
  }
  return guarded(at::empty_strided(sizes, strides).copy_(at::randn(sizes)));
}

}  // namespace stillrun::kernels::testing
