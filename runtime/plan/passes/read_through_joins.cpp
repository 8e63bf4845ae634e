#include <map>

#include "ops/steps/copy.h"
#include "ops/steps/pointwise.h"
#include "ops/tensor/layout.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using ops::Step;

/// Two copies that fill a view, one after the other along an axis.
struct Join {
  std::array<int, 2> copies;
  int64_t axis;
};

class Splitter {
 public:
  explicit Splitter(ops::Trace& trace)
      : trace_(trace), uses_(trace), first_writers_(trace.buffers.size(), -1), erased_(trace.steps.size()) {
    for (auto index = static_cast<int>(trace.steps.size()); index-- > 0;) {
      for (const TensorView& view : trace.steps[index].outputs) {
        first_writers_[view.buffer] = index;
      }
    }
  }

  bool run() {
    std::map<int, std::vector<Step>> replacements;
    for (int index = 0; index < std::ssize(trace_.steps); ++index) {
      const Step& step = trace_.steps[index];
      const auto* pointwise = step.as<ops::Pointwise>();
      const bool may_split = pointwise && !pointwise->along_rows() && step.outputs.size() == 1;
      for (size_t input = 0; may_split && !erased_[index] && input < step.inputs.size(); ++input) {
        if (const std::optional<Join> join = find_join(step.inputs[input], index)) {
          replacements.emplace(index, split(step, input, *join));
          erased_[index] = erased_[join->copies[0]] = erased_[join->copies[1]] = true;
        }
      }
    }
    if (replacements.empty()) {
      return false;
    }
    std::vector<Step> steps;
    for (int index = 0; index < std::ssize(trace_.steps); ++index) {
      if (!erased_[index]) {
        steps.push_back(std::move(trace_.steps[index]));
      }
      std::ranges::move(replacements[index], std::back_inserter(steps));
    }
    trace_.steps = std::move(steps);
    return true;
  }

 private:
  std::optional<Join> find_join(const TensorView& view, int reader) {
    const Uses::Use& use = uses_[view];
    if (use.reads != 1 || use.writes != 2 || !trace_.buffer(view).is_private() || !trace_.covers(view)) {
      return std::nullopt;
    }
    const std::array copies{first_writers_[view.buffer], use.writer};
    // Where each piece's producer can write it in its place, the join is free already.
    const auto is_free = [&](int copy) {
      return uses_.private_writer(trace_, trace_.steps[copy].inputs[0], copy) >= 0;
    };
    const auto is_piece = [&](int copy) {
      const Step& step = trace_.steps[copy];
      return step.as<ops::Copy>() && uses_.region[copy] == uses_.region[reader] &&
             step.outputs[0].rank() == view.rank() + 1;
    };
    if (!std::ranges::all_of(copies, is_piece) || std::ranges::all_of(copies, is_free)) {
      return std::nullopt;
    }
    // The copies of a `cat` have one more axis, for pieces that are evenly spaced.
    const TensorView &first = trace_.steps[copies[0]].outputs[0], &second = trace_.steps[copies[1]].outputs[0];
    for (int64_t axis = 0; axis < view.rank(); ++axis) {
      const int64_t length = first.shape[axis + 1];
      if (length < view.shape[axis] && first == view.narrow(axis, 0, length).insert(axis) &&
          second == view.narrow(axis, length, view.shape[axis] - length).insert(axis)) {
        return Join{copies, axis};
      }
    }
    return std::nullopt;
  }

  /// Each part goes to a buffer of its own first, as the next passes expect, and the copy from there is elided later.
  std::vector<Step> split(const Step& step, size_t input, const Join& join) {
    std::vector<Step> steps;
    int64_t start = 0;
    for (const int index : join.copies) {
      const Step& copy = trace_.steps[index];
      const TensorView piece = copy.inputs[0].select(join.axis, 0);
      const auto part_of = [&](const TensorView& view) {
        return view.narrow(join.axis, start, piece.shape[join.axis]);
      };
      const TensorView place = part_of(step.outputs[0]), result = trace_.allocate(preserved_spec(place));
      Step part(*step.as<ops::Pointwise>(), {}, {result});
      std::ranges::transform(step.inputs, std::back_inserter(part.inputs), part_of);
      part.inputs[input] = piece;
      part.operators = copy.operators;
      part.operators.append(step.operators.begin(), step.operators.end());
      steps.push_back(std::move(part));
      steps.emplace_back(ops::Copy(), Step::Inputs{result}, Step::Outputs{place}).operators = copy.operators;
      start += piece.shape[join.axis];
    }
    return steps;
  }

  ops::Trace& trace_;
  Uses uses_;
  std::vector<int> first_writers_;
  std::vector<bool> erased_;
};

}  // namespace

void read_through_joins(ops::Trace& trace) {
  if (Splitter(trace).run()) {
    fuse_pointwise(trace);
  }
}

}  // namespace stillrun
