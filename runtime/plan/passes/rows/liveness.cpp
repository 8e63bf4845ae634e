#include "runtime/plan/passes/rows/liveness.h"

#include "ops/kernels/rows/on_rows.h"
#include "ops/steps/attention.h"
#include "ops/steps/copy.h"
#include "ops/steps/indexing.h"
#include "ops/steps/product.h"
#include "ops/steps/quantize.h"
#include "ops/steps/reduce.h"
#include "ops/tensor/layout.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun::rows {
namespace {

using ops::Attention;
using ops::Buffer;
using ops::Step;

/// A buffer that is read in more ways, as by an unrolled loop, is needed whole.
constexpr size_t kMostSeeds = 8;

/// Whether the step's kind computes each token from that token alone, but for the keys of an attention.
bool works_by_token(const Step& step, const TokenAxes& axes, Batch batch, const ops::Trace& trace) {
  const Shape& shape = step.outputs[0].shape;
  const bool spares_columns = std::max(axes.text, axes.place) < shape.rank() - 1;
  const bool has_a_row_each = spares_columns && shape.numel() / shape[-1] == batch.tokens();
  if (step.is_barrier() || step.inputs.size() + step.outputs.size() >= kernels::kMostRowOperands) {
    return false;
  }
  if (const auto* pointwise = step.as<ops::Pointwise>()) {
    return spares_columns || !pointwise->along_rows();
  }
  if (const auto* product = step.as<ops::Product>()) {
    return has_a_row_each && !product->blas && is_packable(step.inputs[ops::kRight], trace);
  }
  if (const auto* quantize = step.as<ops::Quantize>()) {
    return has_a_row_each && !quantize->format.by_image;
  }
  return step.as<Attention>() ? axes.place == 2 && axes.outer() <= 0 && shape[0] == batch.texts
                              : step.as<ops::Copy>() || step.as<ops::Reduce>();
}

class Analysis {
 public:
  Analysis(ops::Trace& trace, Liveness& found) : trace_(trace), found_(found), uses_(trace) { find_early_buffers(); }

  void run(c10::ArrayRef<TensorView> results) {
    for (size_t id = 0; id < trace_.buffers.size(); ++id) {
      const Buffer& buffer = trace_.buffers[id];
      const bool has_one_writer = buffer.kind == Buffer::Kind::Result && uses_.buffers[id].writes == 1;
      found_.demands[id].is_whole = !buffer.is_private() && (buffer.overwritten || !has_one_writer);
    }
    for (const TensorView& view : results) {
      of(view).is_whole = !need_some(view, nullptr) || of(view).is_whole;
    }
    for (size_t index = trace_.steps.size(); index-- > 0;) {
      const Step& step = trace_.steps[index];
      found_.is_early[index] = std::ranges::any_of(step.outputs, [&](const auto& view) { return of(view).is_early; });
      std::optional<Liveness::Skip>& skip = found_.skips[index];
      if (!found_.is_early[index] && !step.outputs.empty()) {
        skip = by_readers(step);
        skip = skip ? skip : by_mask(step);
      }
      for (size_t input = 0; input < step.inputs.size(); ++input) {
        if (const TensorView& view = step.inputs[input]; found_.is_early[index]) {
          need_early(view);
        } else if (view.present() && !(skip && need_by_token(step, input, *skip)) &&
                   !need_some(view, input == ops::Indexing::kTable ? &step : nullptr)) {
          of(view).is_whole = true;
        }
      }
    }
  }

 private:
  Liveness::Demand& of(const TensorView& view) { return found_.demands[view.buffer]; }

  /// Those that can be had before any product runs, and before anything is overwritten.
  void find_early_buffers() {
    std::vector<BufferId> overwritten;
    for (BufferId id = 0; id < std::ssize(trace_.buffers); ++id) {
      const Buffer& buffer = trace_.buffers[id];
      can_be_early_.push_back(!buffer.overwritten);
      if (buffer.overwritten && buffer.kind == Buffer::Kind::Argument) {
        overwritten.push_back(id);
      }
    }
    for (BufferId id = 0; id < std::ssize(trace_.buffers); ++id) {
      if (can_be_early_[id] && trace_.buffers[id].kind == Buffer::Kind::Argument) {
        can_be_early_[id] =
            std::ranges::none_of(overwritten, [&](BufferId other) { return trace_.shares_storage(id, other); });
      }
    }
    for (size_t index = 0; index < trace_.steps.size(); ++index) {
      const Step& step = trace_.steps[index];
      const bool can = !step.is_barrier() && !step.work->contraction() && !step.as<Attention>() &&
                       (uses_.region[index] == 0 || !step.may_raise()) &&
                       std::ranges::all_of(step.inputs, [&](const TensorView& view) { return can_be_early(view); });
      for (const TensorView& view : step.outputs) {
        can_be_early_[view.buffer] = can_be_early_[view.buffer] && can;
      }
    }
  }

  bool can_be_early(const TensorView& view) const { return !view.present() || can_be_early_[view.buffer]; }

  void need_early(const TensorView& view) {
    if (view.present()) {
      of(view).is_whole = of(view).is_early = true;
    }
  }

  void need(const TensorView& view, const TokenLayout& layout, const LiveSet& live) {
    Liveness::Demand& demand = of(view);
    join(demand.live, live);
    demand.is_whole =
        demand.is_whole || demand.layout.value_or(layout) != layout || demand.live.seeds.size() > kMostSeeds;
    demand.layout = layout;
  }

  static void join(LiveSet& live, const LiveSet& other) {
    live.batch = other.batch;
    live.seeds.insert(other.seeds.begin(), other.seeds.end());
    live.masks.insert(other.masks.begin(), other.masks.end());
  }

  std::optional<Liveness::Skip> by_readers(const Step& step) {
    std::optional<Liveness::Skip> skip;
    for (const TensorView& view : step.outputs) {
      const Liveness::Demand& demand = of(view);
      const std::optional<TokenAxes> axes = demand.layout ? axes_of(view, *demand.layout) : std::nullopt;
      if (demand.is_whole || !axes || (skip && (skip->axes != axes || skip->live.batch != demand.live.batch))) {
        return std::nullopt;
      }
      skip = skip ? skip : Liveness::Skip{.axes = *axes};
      join(skip->live, demand.live);
    }
    return skip && works_by_token(step, skip->axes, skip->live.batch, trace_) ? skip : std::nullopt;
  }

  std::optional<Liveness::Skip> by_mask(const Step& step) {
    std::optional<Masking> masking =
        masking_of(step, trace_, [&](const TensorView& view) { return can_be_early(view); });
    if (!masking || !works_by_token(step, masking->axes, masking->batch, trace_) ||
        std::ranges::all_of(step.inputs, [&](const TensorView& view) { return can_be_early(view); })) {
      return std::nullopt;
    }
    LiveSet live{masking->batch};
    for (size_t output = 0; output < step.outputs.size(); ++output) {
      const TensorView& view = step.outputs[output];
      const Liveness::Demand& demand = of(view);
      if (output == masking->output || masking->is_of_the_mask[output]) {
        continue;
      }
      if (demand.is_whole || !demand.layout || layout_of(view, masking->axes, masking->batch) != demand.layout) {
        return std::nullopt;
      }
      join(live, demand.live);
    }
    std::ranges::for_each(masking->is_kept.inputs, [&](const TensorView& view) { need_early(view); });
    for (size_t output = 0; output < step.outputs.size(); ++output) {
      const Formula other(step, step.as<ops::Pointwise>()->program.results[output]);
      for (const TensorView& view : masking->is_of_the_mask[output] ? other.inputs : Step::Inputs()) {
        of(view).is_whole = true;
      }
    }
    const auto is_same = [&](const Seed& seed) {
      return std::holds_alternative<Formula>(seed) && std::get<Formula>(seed) == masking->is_kept;
    };
    live.seeds.insert(find_or_add(found_.seeds, is_same, masking->is_kept));
    return Liveness::Skip{live, masking->axes, std::move(masking)};
  }

  template <class Item>
  static size_t find_or_add(std::vector<Item>& items, const auto& is_same, const auto& item) {
    const auto place = static_cast<size_t>(std::ranges::find_if(items, is_same) - items.begin());
    if (place == items.size()) {
      items.emplace_back(item);
    }
    return place;
  }

  bool need_by_token(const Step& step, size_t input, const Liveness::Skip& skip) {
    const TensorView& view = step.inputs[input];
    const auto* attention = step.as<Attention>();
    const bool is_by_key = attention && (input == Attention::kKey || input == Attention::kValue);
    if (step.as<ops::Product>() ? input != ops::kLeft && input != ops::kAddend
                                : attention && input > (attention->picks ? Attention::kQuery : Attention::kValue)) {
      return false;
    }
    const std::optional<TokenLayout> layout = layout_of(view, skip.axes, skip.live.batch);
    LiveSet live = skip.live;
    if (!layout || of(view).is_whole || (is_by_key && !add_mask(step, live))) {
      return false;
    }
    need(view, *layout, live);
    return true;
  }

  bool add_mask(const Step& step, LiveSet& live) {
    const Attention& attention = *step.as<Attention>();
    const Mask mask{step.inputs[Attention::kMask], step.inputs[Attention::kFlags], attention.hiding, attention.causal};
    if (!(mask.added.present() || mask.flags.present()) || !can_be_early(mask.added) || !can_be_early(mask.flags)) {
      return false;
    }
    need_early(mask.added);
    need_early(mask.flags);
    const auto is_same = [&](const Mask& other) {
      return std::tie(other.added, other.flags, other.hiding.when, other.hiding.fill, other.causal) ==
             std::tie(mask.added, mask.flags, mask.hiding.when, mask.hiding.fill, mask.causal);
    };
    live.masks.insert(find_or_add(found_.masks, is_same, mask));
    return true;
  }

  /// For a view that has a few tokens, or that may be the table from which `reader` picks a few.
  bool need_some(const TensorView& view, const Step* reader) {
    const std::optional<TokenLayout> layout = of(view).is_whole ? std::nullopt : likely_layout(view);
    if (!layout) {
      return false;
    }
    size_t seed = found_.seeds.size();
    if (const auto places = places_of(view, *layout)) {
      const auto is_same = [&](const Seed& other) {
        const auto* fixed = std::get_if<kernels::ListRows::Fixed>(&other);
        return fixed && std::pair(fixed->first, fixed->count) == *places;
      };
      seed = find_or_add(found_.seeds, is_same, kernels::ListRows::Fixed{places->first, places->second});
    } else if (std::optional<Picked> picked = reader ? picks_of(*reader, *layout) : std::nullopt) {
      std::ranges::for_each(picked->indices, [&](const TensorView& index) { need_early(index); });
      found_.seeds.emplace_back(std::move(*picked));
    } else {
      return false;
    }
    need(view, *layout, {layout->batch, {seed}});
    return true;
  }

  /// Any layout gives right answers. This one takes the writer's rows for tokens, and the reader's longest stride for
  /// that of the texts.
  std::optional<TokenLayout> likely_layout(const TensorView& view) {
    if (of(view).layout || uses_[view].writer < 0 || view.rank() == 0) {
      return of(view).layout;
    }
    const Step::Outputs& outputs = trace_.steps[uses_[view].writer].outputs;
    const TensorView& written = *std::ranges::find(outputs, view.buffer, &TensorView::buffer);
    if (written.rank() < 2 || written.numel() == 0 || written.dtype != view.dtype ||
        (trace_.buffer(view).kind == Buffer::Kind::Result && view.dtype != c10::kFloat) || !written.is_contiguous() ||
        !trace_.covers(written)) {
      return std::nullopt;
    }
    const int64_t width = written.shape[-1], tokens = written.numel() / width;
    const int64_t longest = view.strides[memory_order(view)[0]];
    const bool has_texts = longest > width && written.numel() % longest == 0 && longest % width == 0;
    const Batch batch = has_texts ? Batch{written.numel() / longest, longest / width} : Batch{1, tokens};
    return batch.length > 1 ? std::optional<TokenLayout>({batch, batch.texts == 1 ? 0 : longest, width}) : std::nullopt;
  }

  std::optional<Picked> picks_of(const Step& step, const TokenLayout& layout) const {
    const auto* indexing = step.as<ops::Indexing>();
    const auto axes = indexing ? axes_of(step.inputs[ops::Indexing::kTable], layout) : std::nullopt;
    if (!axes || indexing->mode != ops::Indexing::Mode::Read || axes->text == axes->place) {
      return std::nullopt;
    }
    Picked picked{.part = {.sizes = step.outputs[0].shape.dims()}};
    const auto coordinate = [&](int64_t axis) {
      kernels::ListRows::Picked::Coordinate own;
      if (const auto* found = std::ranges::find(indexing->indexed_axes, axis); found != indexing->indexed_axes.end()) {
        const TensorView& index = step.inputs[ops::Indexing::kFirstIndex + (found - indexing->indexed_axes.begin())];
        picked.indices.push_back(index);
        return decltype(own){picked.indices.size() - 1, index.strides, index.dtype == c10::kInt};
      }
      for (const int64_t along : indexing->table_axes) {
        own.strides.push_back(axis >= 0 && along == axis ? 1 : 0);
      }
      return own;
    };
    kernels::ListRows::Picked& part = picked.part;
    part.text = coordinate(axes->text);
    part.place = coordinate(axes->place);
    for (size_t axis = 0; axis < part.sizes.size(); ++axis) {
      part.sizes[axis] = part.text.strides[axis] == 0 && part.place.strides[axis] == 0 ? 1 : part.sizes[axis];
    }
    const bool is_few = part.place.input && Shape(part.sizes).numel() < layout.batch.tokens();
    const auto is_early = [&](const TensorView& view) { return can_be_early(view); };
    return is_few && std::ranges::all_of(picked.indices, is_early) ? std::optional(picked) : std::nullopt;
  }

  ops::Trace& trace_;
  Liveness& found_;
  Uses uses_;
  std::vector<bool> can_be_early_;  // By buffer.
};

}  // namespace

Liveness::Liveness(ops::Trace& trace, c10::ArrayRef<TensorView> results)
    : demands(trace.buffers.size()), skips(trace.steps.size()), is_early(trace.steps.size()) {
  Analysis(trace, *this).run(results);
}

}  // namespace stillrun::rows
