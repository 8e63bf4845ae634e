#include "runtime/plan/assemble.h"

#include "ops/steps/contraction.h"
#include "ops/steps/loop.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using ops::Buffer;
using ops::Step;

/// About what a node takes, with its kernel, its description and its entries in the value table.
constexpr size_t kBytesPerNode = 1024;

/// With size 1 along each axis that repeats its elements.
TensorView unbroadcast(TensorView view) {
  for (int64_t axis = 0; axis < view.rank(); ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] > 1) {
      view = view.narrow(axis, 0, 1);
    }
  }
  return view;
}

Plan::Description describe(const Step& step) {
  Plan::Description description{step.operators, {}, {step.outputs[0].dtype, step.outputs[0].shape}};
  for (const TensorView& view : step.inputs) {
    if (view.present()) {
      description.inputs.emplace_back(view.dtype, unbroadcast(view).shape);
    }
  }
  return description;
}

class Assembler {
 public:
  Assembler(const ops::Trace& trace, const Boundary& boundary, Weights& weights, Plan& plan)
      : trace_(trace),
        weights_(weights),
        plan_(plan),
        lowering_{trace, {.threads = plan.signature.threads}},
        bases_(trace.buffers.size(), kUnseen) {
    for (uint32_t i = 0; i < boundary.size(); ++i) {
      bases_[boundary[i]] = i;
    }
    size_t wide = 0;
    for (const Step& step : trace.steps) {
      wide += step.inputs.size() > ProcessedNodeInputs::kInline ? step.inputs.size() : 0;
    }
    plan.wide_inputs.reserve(wide);  // Nodes point into it.
    plan.values.push_back(nullptr);  // For absent operands.
    plan.nodes.reserve(trace.steps.size());
    plan.descriptions.reserve(trace.steps.size());
  }

  void run() {
    lifetimes_ = find_lifetimes(trace_);
    for (const Step& step : trace_.steps) {
      add_node(step);
    }
    plan_.header_count = lowering_.headers;
    for (Lifetime& block : plan_.blocks) {
      block.bytes += plan_.guarded ? kAlignment : 0;
    }
    plan_.layout = pack(plan_.blocks);
    verify(plan_.blocks, plan_.layout);
    for (Plan::Address& address : plan_.in_arena) {
      address.offset += static_cast<int64_t>(plan_.layout.offsets[address.base]);
    }
    plan_.bytes += sizeof(Plan) + plan_.nodes.size() * kBytesPerNode +
                   (plan_.signature.leaves.size() + plan_.results.items.size()) * sizeof(Results::Item);
  }

 private:
  static constexpr uint32_t kUnseen = UINT32_MAX;

  ValueIndex add_value(void* address) {
    plan_.values.push_back(address);
    return to_value_index(plan_.values.size() - 1);
  }

  uint32_t add_block(const Lifetime& block) {
    plan_.blocks.push_back(block);
    return static_cast<uint32_t>(plan_.blocks.size() - 1);
  }

  static std::byte* address_of(const Buffer& constant, const TensorView& view) {
    return static_cast<std::byte*>(constant.tensor.storage().mutable_data()) + view.offset * view.element_bytes();
  }

  ValueIndex add_view(const TensorView& view) {
    if (!view.present()) {
      return 0;
    }
    const Buffer& buffer = trace_.buffer(view);
    uint32_t& base = bases_[view.buffer];
    if (buffer.kind == Buffer::Kind::Weight) {
      weights_.keep(buffer.tensor);
    }
    const ValueIndex value = add_value(buffer.is_constant() ? address_of(buffer, view) : nullptr);
    if (base == kUnseen) {
      base = buffer.is_constant() ? 0 : add_block(lifetimes_[view.buffer]);
      if (buffer.kind == Buffer::Kind::Folded) {
        keep(buffer.tensor);
      }
    }
    if (!buffer.is_constant()) {
      (buffer.kind == Buffer::Kind::Temporary ? plan_.in_arena : plan_.in_call)
          .push_back({value, base, view.offset * view.element_bytes()});
    }
    if (view.step != 0) {
      plan_.loops.back().steps.emplace_back(value, view.step * view.element_bytes());
    }
    return value;
  }

  void keep(const at::Tensor& constant) {
    plan_.constants.push_back(constant);
    plan_.bytes += constant.storage().nbytes();
  }

  ValueIndex add_packed(const TensorView& view, const kernels::KernelPtr& kernel) {
    const Buffer& buffer = trace_.buffer(view);
    if (buffer.kind == Buffer::Kind::Weight) {
      const bool whole = trace_.covers(unbroadcast(view));
      return add_value(weights_.packed(buffer.tensor, view.offset, whole, kernel).mutable_data_ptr());
    }
    keep(pack_constant(*kernel, reinterpret_cast<const float*>(address_of(buffer, view))));
    return add_value(plan_.constants.back().mutable_data_ptr());
  }

  void add_node(const Step& step) {
    const auto index = static_cast<uint32_t>(plan_.nodes.size());
    kernels::KernelPtr kernel = step.work->lower(step, lowering_);
    if (!kernel) {
      if (const auto* begin = step.as<ops::LoopBegin>()) {
        plan_.loops.push_back({.begin = index, .trips = begin->trips});
      }
      trips_ = step.as<ops::LoopBegin>() ? plan_.loops.back().trips : 1;
      plan_.loops.back().end = index;
      plan_.nodes.emplace_back();
      plan_.descriptions.emplace_back();
      return;
    }

    for (const TensorView* view : step.views()) {
      plan_.elements += static_cast<double>(view->numel()) * static_cast<double>(trips_);
    }
    c10::SmallVector<ValueIndex, 8> inputs;
    const bool packs = kernel->packing().has_value();
    for (const TensorView& view : step.inputs) {
      inputs.push_back(packs && inputs.size() == ops::kRight ? add_packed(view, kernel) : add_view(view));
    }
    const ValueIndex first_output = to_value_index(plan_.values.size());
    for (const TensorView& view : step.outputs) {
      add_view(view);
    }
    const ValueIndex scratch = add_value(nullptr);
    if (kernel->scratch_bytes() > 0) {
      plan_.in_arena.push_back({scratch, add_block({kernel->scratch_bytes(), index, index})});
    }
    plan_.nodes.push_back(
        {kernel.get(), {inputs, plan_.wide_inputs}, first_output, to_value_index(step.outputs.size())});
    plan_.descriptions.push_back(describe(step));
    plan_.kernels.push_back(std::move(kernel));
  }

  const ops::Trace& trace_;
  Weights& weights_;
  Plan& plan_;
  ops::Lowering lowering_;
  std::vector<uint32_t> bases_;  // Of each buffer: its block, or its place in the boundary.
  std::vector<Lifetime> lifetimes_;
  int64_t trips_ = 1;  // Of the step being added.
};

}  // namespace

void assemble(const ops::Trace& trace, const Boundary& boundary, Weights& weights, Plan& plan) {
  Assembler(trace, boundary, weights, plan).run();
}

}  // namespace stillrun
