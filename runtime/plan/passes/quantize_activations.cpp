#include "ops/steps/attention.h"
#include "ops/steps/contraction.h"
#include "ops/steps/convolution.h"
#include "ops/steps/quantize.h"
#include "runtime/plan/passes/passes.h"
#include "runtime/weights/store.h"

namespace stillrun {
namespace {

using kernels::ActivationFormat;
using ops::kAddend;
using ops::kLeft;
using ops::Step;

/// Null unless the step's left operand is to be quantized.
kernels::OperandFormats* formats_of(const Step& step) {
  ops::Contraction* contraction = step.work->contraction();
  return contraction && contraction->formats.left ? &contraction->formats : nullptr;
}

/// Whether the two views have the same rows in the same order, so that one set of quantized activations serves both.
bool have_same_rows(const TensorView& a, const TensorView& b, const ActivationFormat& format) {
  return a == b || (!format.by_image && std::tie(a.buffer, a.offset, a.step) == std::tie(b.buffer, b.offset, b.step) &&
                    a.is_contiguous() && b.is_contiguous() && a.numel() == b.numel() && a.shape[-1] == b.shape[-1]);
}

/// Only a convolution whose own input has a fixed scale adds quantized activations. A transformer's residual stream
/// stays float32.
bool can_add_quantized(const Step& step) {
  const kernels::OperandFormats* formats = formats_of(step);
  return formats && formats->left.value().by_image && formats->left.value().range &&
         !step.work->contraction()->epilogue.gates;
}

class Quantizer {
 public:
  Quantizer(ops::Trace& trace, const WeightStore& weights, bool allows_winograd)
      : trace_(trace),
        weights_(weights),
        allows_winograd_(allows_winograd),
        uses_(trace),
        readers_(trace.buffers.size()) {}

  void run() {
    for (int i = 0; i < std::ssize(trace_.steps); ++i) {
      choose_format(trace_.steps[i]);
      for (size_t input = 0; input < trace_.steps[i].inputs.size(); ++input) {
        if (const TensorView& view = trace_.steps[i].inputs[input]; view.present()) {
          readers_[view.buffer].emplace_back(i, input);
        }
      }
    }
    round_attention();
    for (int i = 0; i < std::ssize(trace_.steps); ++i) {
      if (i > 0 && uses_.region[i] != uses_.region[i - 1]) {
        known_.clear();
      }
      if (kernels::OperandFormats* formats = formats_of(trace_.steps[i])) {
        quantize_inputs(trace_.steps[i], *formats);
        quantize_output(i, *formats);
      }
      steps_.push_back(std::move(trace_.steps[i]));
    }
    trace_.steps = std::move(steps_);
  }

 private:
  /// Floats whose quantized activations exist.
  struct Known {
    TensorView floats;
    ActivationFormat format;
    BufferId quantized;
  };

  /// Null if the step's right operand is no weight.
  Weight* weight_of(const Step& step) const {
    const ops::Buffer& buffer = trace_.buffer(step.inputs[ops::kRight]);
    return buffer.kind == ops::Buffer::Kind::Weight ? weights_.find(buffer.tensor.storage()).get() : nullptr;
  }

  void choose_format(Step& step) {
    ops::Contraction* contraction = step.work->contraction();
    Weight* weight = contraction ? weight_of(step) : nullptr;
    const auto layout = weight ? contraction->panels_for_quantized(step, trace_) : std::nullopt;
    if (layout) {
      const TensorView& right = step.inputs[ops::kRight];
      const Panels panels = weight->panels({right.offset, *layout, right.dtype});
      const auto* convolution = allows_winograd_ ? step.as<ops::Convolution>() : nullptr;
      if (convolution && panels.encoding.format == kernels::Format::BFloat16 &&
          convolution->winograd_beats_bfloat16(step)) {
        return;
      }
      const int64_t rows = step.outputs[0].numel() / (layout->groups * layout->columns);
      contraction->formats.left =
          ActivationFormat::of(*layout, panels.encoding, static_cast<const float*>(panels.bytes.data()),
                               contraction->reads_images(), rows, {});
    }
  }

  /// Where we round what the products read, attention may round its operands too.
  void round_attention() {
    const bool rounds = std::ranges::any_of(
        trace_.steps, [](const Step& step) { return formats_of(step) && !formats_of(step)->left.value().is_own; });
    for (const Step& step : trace_.steps) {
      if (auto* attention = step.as<ops::Attention>()) {
        attention->may_round = rounds;
      }
    }
  }

  const Known* find(const TensorView& view, c10::function_ref<bool(const ActivationFormat&)> serves) const {
    const auto [first, last] = known_.equal_range(view.buffer);
    const auto found = std::find_if(first, last, [&](const auto& entry) {
      return serves(entry.second.format) && have_same_rows(entry.second.floats, view, entry.second.format);
    });
    return found == last ? nullptr : &found->second;
  }

  const Known& add(const TensorView& floats, const ActivationFormat& format) {
    const BufferId quantized = ops::allocate_quantized(trace_, format, floats.shape).buffer;
    return known_.emplace(floats.buffer, Known{floats, format, quantized})->second;
  }

  static TensorView quantized_view(const TensorView& view, const Known& known) {
    return {ops::quantized_spec(known.format, view.shape), known.quantized};
  }

  void quantize_inputs(Step& step, kernels::OperandFormats& formats) {
    TensorView& left = step.inputs[kLeft];
    ActivationFormat& format = formats.left.value();
    const auto find_left = [&] { return find(left, [&](const ActivationFormat& other) { return other == format; }); };
    // A step of its own has each row in L1 anyway, so a finer scale chosen there costs next to nothing.
    if (!find_left() && !format.by_image && !format.is_own) {
      format.range.reset();
    }
    const Known* known = find_left();
    if (!known) {
      known = &add(left, format);
      steps_.emplace_back(ops::Quantize(format), Step::Inputs{left}, Step::Outputs{quantized_view(left, *known)})
          .operators = {step.operators[0]};
    }
    left = quantized_view(left, *known);

    TensorView& addend = step.inputs[kAddend];
    const auto is_fixed_image = [](const ActivationFormat& other) { return other.by_image && other.range; };
    if (const Known* same = can_add_quantized(step) ? find(addend, is_fixed_image) : nullptr) {
      formats.addend = same->format;
      addend = quantized_view(addend, *same);
    }
  }

  /// Has the step write quantized activations if those serve all its readers.
  void quantize_output(int index, kernels::OperandFormats& formats) {
    TensorView& out = trace_.steps[index].outputs[0];
    const auto& readers = readers_[out.buffer];
    const auto left_reader = std::ranges::find_if(
        readers, [&](const auto& reader) { return reader.second == kLeft && formats_of(trace_.steps[reader.first]); });
    if (left_reader == readers.end() || uses_[out].writes != 1 || !trace_.buffer(out).is_private()) {
      return;
    }
    const ActivationFormat& wanted = formats_of(trace_.steps[left_reader->first])->left.value();
    const auto is_served = [&](const auto& reader) {
      const Step& step = trace_.steps[reader.first];
      return uses_.region[reader.first] == uses_.region[index] && formats_of(step) &&
             have_same_rows(out, step.inputs[reader.second], wanted) &&
             (reader.second == kLeft ? formats_of(step)->left == wanted
                                     : reader.second == kAddend && wanted.by_image && can_add_quantized(step));
    };
    if (wanted.range && formats.left.value().has_scales() && formats.left.value().by_image == wanted.by_image &&
        std::ranges::all_of(readers, is_served)) {
      formats.out = wanted;
      out = quantized_view(out, add(out, wanted));
    }
  }

  ops::Trace& trace_;
  const WeightStore& weights_;
  bool allows_winograd_;
  Uses uses_;
  std::vector<c10::SmallVector<std::pair<int, size_t>, 2>> readers_;  // Of each buffer: the step and its input.
  std::multimap<BufferId, Known> known_;
  std::vector<Step> steps_;
};

}  // namespace

void quantize_activations(ops::Trace& trace, const WeightStore& weights, bool allows_winograd) {
  if (weights.has_narrow_panels()) {
    Quantizer(trace, weights, allows_winograd).run();
  }
}

}  // namespace stillrun
