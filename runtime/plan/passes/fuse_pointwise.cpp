#include "ops/steps/pointwise.h"
#include "ops/tensor/layout.h"
#include "runtime/plan/passes/passes.h"

namespace stillrun {
namespace {

using kernels::Instruction;
using ops::Pointwise;
using ops::Step;

/// Keeps a program's tiles within L1, and the time to fuse a long chain linear.
constexpr size_t kMaxInstructions = 96;

/// Re-expresses all the views of a step over another shape. Leaves it unchanged if strides cannot.
bool reindex_step(Step& step, const TensorSpec& from, const TensorSpec& to) {
  if (same_layout(from, to)) {
    return true;
  }
  if (step.as<Pointwise>()->along_rows()) {
    return false;
  }
  const auto views = step.views();
  c10::SmallVector<TensorView, 4> reindexed;
  for (const TensorView* view : views) {
    std::optional<TensorView> moved = reindex(*view, from, to);
    if (!moved) {
      return false;
    }
    reindexed.push_back(std::move(*moved));
  }
  for (size_t i = 0; i < views.size(); ++i) {
    *views[i] = std::move(reindexed[i]);
  }
  return true;
}

class Fuser {
 public:
  explicit Fuser(ops::Trace& trace)
      : trace_(trace),
        uses_(trace),
        erased_(trace.steps.size()),
        has_reader_(trace.steps.size()),
        written_at_(trace.buffers.size(), -1) {}

  void run() {
    for (int i = 0; i < std::ssize(trace_.steps); ++i) {
      int position = i;
      note_writes(position);
      while (trace_.steps[position].as<Pointwise>() && fuse_a_producer(position)) {
      }
      for (const TensorView& view : trace_.steps[position].inputs) {
        if (view.present() && written_at_[view.buffer] >= 0) {
          has_reader_[written_at_[view.buffer]] = true;
        }
      }
    }
    erase_steps(trace_, erased_);
  }

 private:
  void note_writes(int position) {
    for (const TensorView& view : trace_.steps[position].outputs) {
      written_at_[view.buffer] = position;
    }
  }

  /// The joint step takes the consumer's place if nothing else has read the producer yet, or else the producer's
  /// if the consumer needs nothing made since.
  bool fuse_a_producer(int& position) {
    Step& consumer = trace_.steps[position];
    int latest = -1;
    for (const TensorView& view : consumer.inputs) {
      latest = std::max(latest, written_at_[view.buffer]);
    }
    for (size_t input = 0; input < consumer.inputs.size(); ++input) {
      const int source = written_at_[consumer.inputs[input].buffer];
      if (source < 0 || uses_.region[source] != uses_.region[position] || (has_reader_[source] && source != latest) ||
          !align(trace_.steps[source], consumer, input, source)) {
        continue;
      }
      append(trace_.steps[source], consumer);
      if (has_reader_[source]) {
        erased_[std::exchange(position, source)] = true;
      } else {
        consumer = std::move(trace_.steps[source]);
        erased_[source] = true;
      }
      note_writes(position);
      return true;
    }
    return false;
  }

  /// Gives the two one shape, such that the consumer reads the producer's results only where they are written.
  bool align(Step& producer, Step& consumer, size_t input, int source) {
    if (!producer.as<Pointwise>() || !trace_.covers(consumer.inputs[input]) ||
        producer.as<Pointwise>()->program.instructions.size() + consumer.as<Pointwise>()->program.instructions.size() >
            kMaxInstructions) {
      return false;
    }
    const TensorView read = consumer.inputs[input];
    const TensorView written = *std::ranges::find(producer.outputs, read.buffer, &TensorView::buffer);
    return (reindex_step(consumer, read, written) || reindex_step(producer, written, read)) &&
           std::ranges::all_of(consumer.inputs, [&](const TensorView& view) {
             return written_at_[view.buffer] != source ||
                    (std::ranges::find(producer.outputs, view) != producer.outputs.end() &&
                     !c10::isReducedFloatingType(view.dtype));  // It is rounded only as it is stored.
           });
  }

  /// The value that `step` has for `view` already, or a new load of it.
  uint16_t value_of(Step& step, const TensorView& view) {
    kernels::Program& program = step.as<Pointwise>()->program;
    if (const auto* output = std::ranges::find(step.outputs, view); output != step.outputs.end()) {
      --uses_[view].reads;
      return program.results[output - step.outputs.begin()];
    }
    for (size_t i = 0; i < program.instructions.size(); ++i) {
      if (program.instructions[i].kind == Instruction::Kind::Load &&
          step.inputs[program.instructions[i].args[0]] == view) {
        --uses_[view].reads;
        return i;
      }
    }
    program.instructions.push_back({Instruction::Kind::Load, {static_cast<uint16_t>(step.inputs.size())}});
    step.inputs.push_back(view);
    return program.instructions.size() - 1;
  }

  void append(Step& step, const Step& consumer) {
    kernels::Program& program = step.as<Pointwise>()->program;
    const kernels::Program& tail = consumer.as<Pointwise>()->program;
    c10::SmallVector<uint16_t, kMaxInstructions> values;
    for (Instruction instruction : tail.instructions) {
      if (instruction.kind == Instruction::Kind::Load) {
        values.push_back(value_of(step, consumer.inputs[instruction.args[0]]));
        continue;
      }
      for (int i = 0; instruction.op && i < instruction.op->arity; ++i) {
        instruction.args[i] = values[instruction.args[i]];
      }
      values.push_back(program.instructions.size());
      program.instructions.push_back(instruction);
    }
    for (size_t i = step.outputs.size(); i-- > 0;) {
      if (uses_[step.outputs[i]].reads == 0 && trace_.buffer(step.outputs[i]).is_private()) {
        step.outputs.erase(step.outputs.begin() + i);
        program.results.erase(program.results.begin() + i);
      }
    }
    for (const uint16_t result : tail.results) {
      program.results.push_back(values[result]);
    }
    step.outputs.append(consumer.outputs.begin(), consumer.outputs.end());
    step.operators.append(consumer.operators.begin(), consumer.operators.end());
  }

  ops::Trace& trace_;
  Uses uses_;
  std::vector<bool> erased_, has_reader_;
  std::vector<int> written_at_;  // The last step so far that writes each buffer.
};

}  // namespace

void fuse_pointwise(ops::Trace& trace) {
  Fuser(trace).run();
}

}  // namespace stillrun
