#include "ops/lower.h"

#include "ops/aten.h"
#include "ops/formula.h"
#include "ops/kernels/attention.h"
#include "ops/kernels/gemm.h"

namespace stillrun::ops {
namespace {

using kernels::KernelPtr;

/// Turns the views of a step into the sizes and strides that its kernel takes.
struct Lowering {
  const Step& step;
  const Trace& trace;
  kernels::Target target;
  size_t& headers;

  const TensorView& in(size_t index) const { return step.inputs[index]; }
  const TensorView& out() const { return step.outputs[0]; }

  kernels::Epilogue epilogue(const Epilogue& from) const {
    return {.alpha = static_cast<float>(from.alpha),
            .has_addend = in(kAddend).present(),
            .beta = static_cast<float>(from.beta),
            .addend_strides = in(kAddend).strides,
            .activation = from.activation};
  }

  kernels::Window window(const Sliding& sliding) const {
    return {in(0).shape.dims(), in(0).strides,  out().shape.dims(), out().strides,
            sliding.size,       sliding.stride, sliding.dilation,   sliding.padding};
  }

  KernelPtr operator()(const Pointwise& work) const {
    kernels::Elementwise elementwise{.sizes = out().shape.dims(), .program = work.program};
    for (const TensorView& view : step.inputs) {
      elementwise.inputs.push_back({element_of(view.dtype).value(), view.strides});
    }
    for (const TensorView& view : step.outputs) {
      elementwise.outputs.push_back({element_of(view.dtype).value(), view.strides});
    }
    return make_kernel(elementwise, target);
  }

  KernelPtr operator()(const Copy& /*work*/) const {
    const auto element_bytes = static_cast<int>(out().element_bytes());
    return make_kernel(kernels::Copy{out().shape.dims(), in(0).strides, out().strides, element_bytes}, target);
  }

  KernelPtr operator()(const Product& work) const {
    if (work.blas) {
      return make_blas_kernel(step, headers);
    }
    return make_kernel(kernels::Gemm{out().shape.dims(), in(kLeft).shape[-1], in(kLeft).strides, in(kRight).strides,
                                     out().strides, is_packable(in(kRight), trace), epilogue(work.epilogue)},
                       target);
  }

  KernelPtr operator()(const Convolution& work) const {
    return make_kernel(
        kernels::Convolution{window(work.sliding), work.groups, in(kRight).strides, epilogue(work.epilogue)}, target);
  }

  KernelPtr operator()(const Pool& work) const {
    return make_kernel(kernels::Pool{work.kind, window(work.sliding)}, target);
  }

  KernelPtr operator()(const Reduce& work) const {
    return make_kernel(kernels::Reduce{work.kind, out().shape.dims(), in(0).select(-1, 0).strides, out().strides,
                                       in(0).shape[-1], in(0).stride(-1)},
                       target);
  }

  KernelPtr operator()(const Gather& work) const {
    return make_kernel(kernels::Gather{.kind = work.kind,
                                       .rows = in(0).shape[0],
                                       .width = in(0).shape[1],
                                       .row_stride = in(0).strides[0],
                                       .indices = in(1).numel(),
                                       .bags = out().shape[0],
                                       .bag_size = work.bag_size,
                                       .out_stride = out().strides[0],
                                       .narrow_indices = in(1).dtype == c10::kInt},
                       target);
  }

  KernelPtr operator()(const Attention& work) const {
    return make_kernel(kernels::Attention{.batch = out().shape[0],
                                          .heads = out().shape[1],
                                          .queries = out().shape[2],
                                          .keys = in(1).shape[2],
                                          .depth = in(0).shape[3],
                                          .value_depth = out().shape[3],
                                          .heads_per_key = out().shape[1] / in(1).shape[1],
                                          .q_strides = in(0).strides,
                                          .k_strides = in(1).strides,
                                          .v_strides = in(2).strides,
                                          .mask_strides = in(3).strides,
                                          .out_strides = out().strides,
                                          .scale = work.scale,
                                          .has_mask = in(3).present(),
                                          .causal = work.causal,
                                          .blind_gives_nan = work.blind_gives_nan},
                       target);
  }

  KernelPtr operator()(const AtenCall& /*work*/) const { return make_aten_kernel(step, headers); }
  KernelPtr operator()(const LoopBegin& /*work*/) const { return nullptr; }
  KernelPtr operator()(const LoopEnd& /*work*/) const { return nullptr; }
};

}  // namespace

KernelPtr lower(const Step& step, const Trace& trace, kernels::Target target, size_t& headers) {
  return std::visit(Lowering{step, trace, target, headers}, step.work);
}

bool is_packable(const TensorView& right, const Trace& trace) {
  for (int64_t axis = 0; axis < right.rank() - 2; ++axis) {
    if (right.shape[axis] > 1 && right.strides[axis] != 0) {
      return false;
    }
  }
  return trace.buffer(right).is_constant() && right.step == 0;
}

}  // namespace stillrun::ops
