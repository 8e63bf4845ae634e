#include "runtime/plan/tracer.h"

#include <ATen/core/class_type.h>

#include "ops/aten/dry_run.h"
#include "runtime/plan/widening.h"

namespace stillrun {
namespace {

using Kind = Instruction::Kind;

/// A step has at most 8 entries in the value table, and one rule emits at most 2,048 steps, so all fit 16 bits.
/// With narrow weights, each product may gain a step that quantizes its input.
constexpr size_t kMaxSteps = 6000;

/// Beyond this, the remaining trips of a loop run one at a time, which keeps plans small.
constexpr size_t kMaxUnrolled = 4096;

/// Larger results are computed on each call, not kept in the plan.
constexpr size_t kMaxFoldedBytes = size_t{16} << 20;

/// Shorter loops gain more from fusion across trips than from a shared body.
constexpr int64_t kMinRolledTrips = 4;

/// The first trips often differ from the rest: in strides, say, or in writing to a constant.
constexpr int64_t kMaxPeeledTrips = 2;

/// Many of ATen's operators refuse a rank above 64, and a rule may add a few axes.
constexpr int64_t kMaxRank = 32;

constexpr const char* kNoRule = "stillrun has no rule for this operator";
constexpr const char* kEditsContainer = "it edits a list or a dict from outside the plan";

bool has_odd_tensor(const c10::IValue& value) {
  bool found = false;
  for_each_tensor(value,
                  [&](const at::Tensor& tensor) { found = found || !is_plain(tensor) || tensor.dim() > kMaxRank; });
  return found;
}

}  // namespace

Position Tracer::run(Position position) {
  starts_in_loop_ = position < code_.end() && code_.instructions[position].in_loop;
  while (position < code_.end()) {
    const std::optional<Position> next = advance(position);
    if (!next) {
      break;
    }
    position = *next;
  }
  return position;
}

std::optional<Position> Tracer::advance(Position position) {
  const Instruction& instruction = code_.instructions[position];
  environment_.runs_on_each_trip = starts_in_loop_ && instruction.in_loop;
  const auto next_if = [&](bool done) { return done ? std::optional(position + 1) : std::nullopt; };
  switch (instruction.kind) {
    case Kind::Call:
      return next_if(builder_.trace.steps.size() < kMaxSteps / (weights_.has_narrow_panels() ? 2 : 1)
                         ? call(instruction)
                         : decline("the plan before it is full"));
    case Kind::GetAttr:
      return next_if(get_attribute(instruction));
    case Kind::SetAttr:
      return std::nullopt;
    case Kind::Move:
      move(instruction);
      return position + 1;
    case Kind::Jump:
      return instruction.target;
    case Kind::Branch:
      return environment_.read(instruction.inputs[0]).value().toBool() ? position + 1 : instruction.target;
    case Kind::LoopHead:
      return enter_loop(position);
    case Kind::LoopNext: {
      const std::optional<c10::IValue> counter = environment_.read(instruction.inputs[0]);
      unrolled_ += position - instruction.target;
      if (!counter || unrolled_ > kMaxUnrolled) {
        return std::nullopt;
      }
      environment_.set(instruction.inputs[0], c10::IValue(counter->toInt() + 1));
      return instruction.target;
    }
  }
  return std::nullopt;
}

std::optional<Position> Tracer::enter_loop(Position head) {
  const Instruction& instruction = code_.instructions[head];
  if (!environment_.read(instruction.inputs[2]).value().toBool()) {
    return instruction.target;
  }
  const std::optional<c10::IValue> counter = environment_.read(instruction.inputs[0]);
  const std::optional<c10::IValue> most = counter ? environment_.read(instruction.inputs[1]) : std::nullopt;
  if (!counter || !most || slope(instruction.inputs[1]) != 0) {
    return std::nullopt;
  }
  if (counter->toInt() >= most->toInt()) {
    return instruction.target;
  }
  const int64_t trips = most->toInt() - counter->toInt();
  const bool worth_rolling = rolls_loops_ && !rolled_ && trips >= kMinRolledTrips &&
                             counter->toInt() <= kMaxPeeledTrips && most->toInt() < std::numeric_limits<int32_t>::max();
  return worth_rolling && roll(head, trips) ? instruction.target : head + 1;
}

void Tracer::move(const Instruction& instruction) {
  c10::SmallVector<std::pair<Environment::Slot, int64_t>, 4> slots;
  for (const ValueId id : instruction.inputs) {
    slots.emplace_back(environment_.slot(id), slope(id));
  }
  for (size_t i = 0; i < slots.size(); ++i) {
    environment_.set(instruction.outputs[i], std::move(slots[i].first));
    if (rolled_) {
      rolled_->slopes[instruction.outputs[i]] = slots[i].second;
    }
  }
}

bool Tracer::get_attribute(const Instruction& instruction) {
  const Environment::Slot owner = environment_.slot(instruction.inputs[0]);
  if (!std::holds_alternative<c10::IValue>(owner)) {
    return false;
  }
  // Assignments end a segment, so the attribute keeps its value until the plan runs and while it does.
  const ObjectPtr object = std::get<c10::IValue>(owner).toObject();
  const auto slot = static_cast<ValueId>(object->type()->getAttributeSlot(instruction.attribute));
  environment_.set(instruction.outputs[0], Location{slot, object});
  return true;
}

bool Tracer::decline(std::string_view reason) {
  reason_ = reason.substr(0, reason.find('\n'));
  return false;
}

bool Tracer::call(const Instruction& instruction) {
  const ops::Operator& op = *instruction.op;
  const auto is_unread_tensor = [&](ValueId id) { return environment_.is_unread_tensor(id); };
  if (!op.rule && (!op.pure || std::ranges::any_of(instruction.inputs, is_unread_tensor))) {
    return decline(kNoRule);
  }
  // Reading a list from outside only to decline an edit would cost a plan for each of its lengths.
  if (op.edits_container() && std::holds_alternative<Location>(environment_.slot(instruction.inputs[0]))) {
    return decline(kEditsContainer);
  }
  ops::Stack stack;
  stack.reserve(instruction.inputs.size() + 1);
  for (const ValueId id : instruction.inputs) {
    const bool is_operand = op.takes_numbers && stack.size() == 1 && stack[0].isTensor();
    std::optional<c10::IValue> value =
        environment_.read(id, is_operand ? Environment::Numbers::AsTensors : Environment::Numbers::Unknown);
    if (!value) {
      return decline(
          op.rule
              ? "an argument is a number or an object that only the call knows, a long container, or no dense tensor"
              : kNoRule);
    }
    if ((value->isTensor() || !op.reads_no_data) && has_odd_tensor(*value)) {
      return decline("a tensor is sparse, nested, quantised or conjugated, or has over 32 dimensions");
    }
    stack.push_back(std::move(*value));
  }
  builder_.current = &op;
  bool applied = false;
  const std::optional<std::string> declined =
      builder_.attempt([&] { applied = rolled_ ? apply_in_loop(instruction, stack) : apply(instruction, stack); });
  if (!applied) {
    return declined && decline(*declined);  // The fallback runs it, and raises eager's error if there is one.
  }
  for (size_t i = 0; i < instruction.outputs.size(); ++i) {
    environment_.set(instruction.outputs[i], std::move(stack.at(i)));
  }
  return true;
}

bool Tracer::apply(const Instruction& instruction, ops::Stack& stack) {
  const ops::Operator& op = *instruction.op;
  if (op.reads_no_data) {
    if (op.edits_container() && !environment_.owns(stack[0])) {
      return decline(kEditsContainer);
    }
    ops::decline_if_refused([&] { op.run(stack); });
    // Tensors as keys are told apart by identity, which stand-ins do not have.
    const bool has_tensor_keys =
        !stack.empty() && stack[0].isGenericDict() && holds_tensors(stack[0].toGenericDict().keyType());
    return !has_tensor_keys || decline("a dict has tensors for keys");
  }
  if (op.pure && std::ranges::all_of(stack, [&](const c10::IValue& value) { return is_constant(value); }) &&
      fold(op, stack)) {
    return true;
  }
  if (!op.rule) {
    return decline(kNoRule);
  }
  const auto keep_weights = [&](bool even_packed) {
    for (const c10::IValue& value : stack) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (even_packed || tensor.dim() < 2) {
          weights_.keep(tensor);
        }
      });
    }
  };
  keep_weights(!op.packs);
  c10::SmallVector<bool, 4> used;
  for (const ValueId id : instruction.outputs) {
    used.push_back(code_.registers[id].read);
  }
  ops::Call call{op, builder_, stack, used, blas_only_};
  if (weights_.has_half_panels() && call_in_float32(call, weights_)) {
    stack = std::move(call.results);
    return true;
  }
  if (!op.has_static_shapes) {
    op.rule(call);
  } else if (std::optional<std::string> reason = builder_.attempt([&] { op.rule(call); })) {
    if (op.packs && has_empty_tensor(stack)) {
      return decline(ops::kEmpty);  // A step of ATen's would keep the weights unpacked.
    }
    keep_weights(/*even_packed=*/true);
    call.results.clear();
    ops::call_within_plan(call, reason->substr(0, reason->find('\n')));
  }
  stack = std::move(call.results);
  return true;
}

bool Tracer::is_constant(const c10::IValue& value) {
  bool all = !value.isObject();
  for_each_tensor(value, [&](const at::Tensor& tensor) { all = all && builder_.is_constant(tensor); });
  return all;
}

bool Tracer::fold(const ops::Operator& op, ops::Stack& stack) {
  ops::Stack results = stack;
  weights_.evaluate(op, results);
  size_t bytes = folded_bytes_;
  for (const c10::IValue& result : results) {
    if (has_odd_tensor(result) || result.isObject()) {
      return false;
    }
    for_each_tensor(result,
                    [&](const at::Tensor& tensor) { bytes += builder_.knows(tensor) ? 0 : tensor.storage().nbytes(); });
  }
  if (bytes > kMaxFoldedBytes) {
    return false;
  }
  folded_bytes_ = bytes;
  for (const c10::IValue& result : results) {
    for_each_tensor(result, [&](const at::Tensor& tensor) { builder_.adopt(tensor); });
  }
  stack = std::move(results);
  return true;
}

}  // namespace stillrun
