#pragma once

#include "ops/trace/step.h"

namespace stillrun::ops {

/// For a product. It uses the frame's tensor headers from `headers` on, and advances that past them.
kernels::KernelPtr make_blas_kernel(const Step& step, size_t& headers);

}  // namespace stillrun::ops
