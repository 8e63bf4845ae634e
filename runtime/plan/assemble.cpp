#include "runtime/plan/assemble.h"

#include "ops/steps/loop.h"
#include "ops/steps/rows.h"
#include "ops/tensor/header.h"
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
  description.why_in_aten = step.work->why_in_aten();
  description.is_on_rows = step.as<ops::OnRows>() && !step.as<ops::OnRows>()->takes_the_dead;
  for (const TensorView& view : step.inputs) {
    if (view.present()) {
      description.inputs.emplace_back(view.dtype, unbroadcast(view).shape);
    }
  }
  return description;
}

class Assembler {
 public:
  Assembler(const ops::Trace& trace, const Boundary& boundary, const Options& options, WeightStore& weights, Plan& plan)
      : trace_(trace),
        weights_(weights),
        plan_(plan),
        lowering_{trace, {.threads = plan.signature.threads}, is_held_in_panels_, encoding_of_, options.winograd},
        bases_(trace.buffers.size(), kUnseen) {
    for (uint32_t i = 0; i < boundary.size(); ++i) {
      bases_[boundary[i]] = i;
    }
    size_t wide = 0;
    for (const Step& step : trace.steps) {
      wide += step.inputs.size() >= ProcessedNodeInputs::kInline ? step.inputs.size() + 1 : 0;  // with a derived form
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
        plan_.constants.push_back(buffer.tensor.storage());
        plan_.bytes += buffer.tensor.storage().nbytes();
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

  /// The forms in which the kernel wants the constant.
  c10::SmallVector<ValueIndex, 2> add_packed(const TensorView& view, const kernels::Kernel& kernel,
                                             const kernels::Packing& packing) {
    const c10::Storage& storage = trace_.buffer(view).tensor.storage();
    const std::shared_ptr<Weight> shared = weights_.find(storage);
    // A constant of the plan alone is packed through a storage that borrows its memory, and may give that up.
    const std::shared_ptr<Weight> weight =
        shared ? shared : std::make_shared<Weight>(borrow_storage(storage.mutable_data(), storage.nbytes()));
    const Weight::Lease still_read = shared ? nullptr : weight->lease();
    c10::SmallVector<ValueIndex, 2> values;
    const auto add = [&](const c10::Storage& form) {
      plan_.constants.push_back(form);
      plan_.bytes += shared ? 0 : form.nbytes();
      values.push_back(add_value(form.mutable_data()));
    };
    if (packing.panels) {
      add(weight->panels({view.offset, *packing.panels, view.dtype}).bytes);
    }
    if (packing.derived_bytes > 0) {
      add(weight->derived(view.offset, view.dtype, kernel));
    }
    return values;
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
    const std::optional<kernels::Packing> packing = kernel->packing();
    c10::SmallVector<ValueIndex, 2> forms;
    for (const TensorView& view : step.inputs) {
      const bool is_packed = packing && packing->input == inputs.size();
      forms = is_packed ? add_packed(view, *kernel, *packing) : forms;
      inputs.push_back(is_packed ? forms[0] : add_view(view));
    }
    if (forms.size() > 1) {
      inputs.push_back(forms[1]);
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
  WeightStore& weights_;
  Plan& plan_;
  std::function<bool(const TensorView&, const kernels::PanelLayout&)> is_held_in_panels_ =
      [this](const TensorView& view, const kernels::PanelLayout& layout) {
        const Buffer& buffer = trace_.buffer(view);
        return buffer.kind == Buffer::Kind::Weight && view.step == 0 &&
               weights_.panels_of(buffer.tensor.storage()).contains({view.offset, layout, view.dtype});
      };
  std::function<kernels::Encoding(const TensorView&, const kernels::PanelLayout&)> encoding_of_ =
      [this](const TensorView& view, const kernels::PanelLayout& layout) {
        const Placement part{view.offset, layout, view.dtype};
        const std::shared_ptr<Weight> weight = weights_.find(trace_.buffer(view).tensor.storage());
        return weight ? weight->encoding_of(part) : part.exact_encoding();
      };
  ops::Lowering lowering_;
  std::vector<uint32_t> bases_;  // Of each buffer: its block, or its place in the boundary.
  std::vector<Lifetime> lifetimes_;
  int64_t trips_ = 1;  // Of the step being added.
};

}  // namespace

void assemble(const ops::Trace& trace, const Boundary& boundary, const Options& options, WeightStore& weights,
              Plan& plan) {
  Assembler(trace, boundary, options, weights, plan).run();
}

}  // namespace stillrun
