// A loop whose trips differ only in offsets is traced once. The body is traced with the counter at its first value,
// and each integer that follows the counter has a slope, which an index turns into the step of a view.

#include <c10/util/safe_numerics.h>

#include "ops/lowering/call.h"
#include "runtime/plan/tracer.h"

namespace stillrun {
namespace {

using ops::require;
using ops::require_value;

constexpr const char* kUnknownValue = "the loop carries a value that only the call knows";

int64_t checked_product(int64_t a, int64_t b) {
  int64_t product = 0;
  require(!c10::mul_overflows(a, b, &product) && std::abs(product) <= std::numeric_limits<int32_t>::max(),
          "an integer that follows the counter exceeds 32 bits");
  return product;
}

/// Checks that an index stays within `size`, and on one side of 0, on all trips.
void check_range(int64_t first, int64_t slope, int64_t trips, int64_t size) {
  require(first >= -size && first < size, "an index is out of range on the first trip");
  const int64_t last = first + checked_product(slope, trips - 1);
  require(first < 0 ? last < 0 && last >= -size : last >= 0 && last < size,
          "an index leaves its range or changes sign");
}

bool is_whole(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes() && tensor.numel() > 0;
}

}  // namespace

int64_t Tracer::slope(ValueId id) const {
  if (!rolled_) {
    return 0;
  }
  const auto found = rolled_->slopes.find(id);
  return found == rolled_->slopes.end() ? 0 : found->second;
}

bool Tracer::follow_counter(const Instruction& instruction, ops::Stack& stack) {
  const std::string_view name = instruction.op->name.toUnqualString();
  const auto slope_of = [&](size_t input) { return slope(instruction.inputs[input]); };
  if (name == "select" && stack[0].isTensor() && stack[1].isInt() && slope_of(1) == 0) {
    const at::Tensor whole = stack[0].toTensor();
    const int64_t axis = Shape(whole.sizes()).axis(stack[1].toInt());
    check_range(stack[2].toInt(), slope_of(2), rolled_->trips, whole.size(axis));
    instruction.op->run(stack);
    stack[0] = builder_.advancing(stack[0].toTensor(), slope_of(2) * whole.stride(axis));
    return true;
  }
  if (name == "__getitem__" && stack[0].isTensorList()) {
    const c10::ArrayRef<c10::IValue> items = stack[0].toListRef();
    check_range(stack[1].toInt(), slope_of(1), rolled_->trips, std::ssize(items));
    const int64_t first = stack[1].toInt() + (stack[1].toInt() < 0 ? std::ssize(items) : 0);
    require(std::ranges::all_of(items, is_plannable), "a list's tensors are not all dense");
    const auto item = [&](int64_t trip) { return builder_.read(items[first + trip * slope_of(1)].toTensor()); };
    TensorView expected = item(0);
    const int64_t step = item(1).offset - expected.offset;
    for (int64_t trip = 1; trip < rolled_->trips; ++trip) {
      expected.offset += step;
      require(item(trip) == expected, "a list's tensors are not evenly spaced in one buffer");
    }
    stack = {builder_.advancing(items[first].toTensor(), step)};
    return true;
  }

  require(std::ranges::all_of(stack, &c10::IValue::isInt) && instruction.outputs.size() == 1,
          "the counter enters something other than an index or integer arithmetic");
  int64_t result = 0;
  if (name == "add" || name == "sub") {
    result = slope_of(0) + (name == "add" ? slope_of(1) : -slope_of(1));
  } else if (name == "neg") {
    result = -slope_of(0);
  } else if (name == "mul" && (slope_of(0) == 0 || slope_of(1) == 0)) {
    result = checked_product(slope_of(0), stack[1].toInt()) + checked_product(slope_of(1), stack[0].toInt());
  } else {
    require(name == "__derive_index" && slope_of(2) == 0,
            "an integer is not linear in the counter");  // start + index * step
    result = slope_of(1) + checked_product(slope_of(0), stack[2].toInt());
  }
  rolled_->slopes[instruction.outputs[0]] = checked_product(result, 1);
  ops::decline_if_refused([&] { instruction.op->run(stack); });
  return true;
}

bool Tracer::apply_in_loop(const Instruction& instruction, ops::Stack& stack) {
  const ops::Operator& op = *instruction.op;
  for (const ValueId id : instruction.outputs) {
    rolled_->slopes.erase(id);
  }
  if (op.edits_container() && std::ranges::find(rolled_->local_lists, stack[0].internalToPointer(),
                                                &c10::IValue::internalToPointer) == rolled_->local_lists.end()) {
    require(op.name == c10::aten::append && environment_.owns(stack[0]) && stack[1].isTensor(),
            "the body edits a container other than by appending a tensor");
    rolled_->appends.emplace_back(stack[0], stack[1].toTensor());
    stack.pop_back();
    return true;
  }
  for (const c10::IValue& value : stack) {
    if (value.isList()) {
      rolled_->read_lists.push_back(value);
    }
  }
  if (std::ranges::any_of(instruction.inputs, [&](ValueId id) { return slope(id) != 0; })) {
    return follow_counter(instruction, stack);
  }
  if (!apply(instruction, stack)) {
    return false;
  }
  if (op.name == c10::prim::ListConstruct) {
    rolled_->local_lists.push_back(stack[0]);
  }
  return true;
}

void Tracer::trace_body(Position head, int64_t trips) {
  const Position rebinding = code_.instructions[head].target - 2;
  const Instruction& rebind = code_.instructions[rebinding];
  ops::Trace& trace = builder_.trace;

  // Each carried tensor gets a buffer of its own. Whatever else is carried must not change.
  std::vector<c10::IValue> carried;
  c10::SmallVector<BufferId, 4> initial;
  for (const ValueId id : rebind.outputs) {
    c10::IValue value = require_value(environment_.read(id), kUnknownValue);
    if (value.isTensor()) {
      require(is_plannable(value) && value.toTensor().is_non_overlapping_and_dense(),
              "the loop carries a tensor that is not dense");
      const TensorView view = builder_.read(value.toTensor());
      initial.push_back(view.buffer);
      value = builder_.publish(builder_.copied(view, spec_of(value.toTensor())));
      environment_.set(id, value);
    }
    carried.push_back(std::move(value));
  }

  const size_t first_step = trace.steps.size();
  builder_.begin_loop(trips);
  rolled_ = {.trips = trips, .slopes = {{code_.instructions[head].inputs[0], 1}}};
  for (Position position = head + 1; position != rebinding;) {
    position = require_value(advance(position), "the body needs the fallback");
  }
  builder_.current = nullptr;

  // The copies would miss a write to what they were taken from.
  for (const ops::Step& step : std::span(trace.steps).subspan(first_step)) {
    require(!step.overwrites ||
                std::ranges::none_of(
                    initial, [&](BufferId buffer) { return trace.shares_storage(buffer, step.outputs[0].buffer); }),
            "the body writes to the first value of a carried tensor");
  }

  // What a trip hands on must be new and have no second name, for a copy to stand in for it.
  std::vector<std::pair<at::Tensor, TensorView>> handed;
  for (size_t i = 0; i < carried.size(); ++i) {
    const c10::IValue next = require_value(environment_.read(rebind.inputs[i]), kUnknownValue);
    if (!carried[i].isTensor()) {
      require(identical(next, carried[i]) && slope(rebind.inputs[i]) == 0,
              "the loop carries a changing value that is no tensor");
      continue;
    }
    require(next.isTensor(), "the loop carries a tensor that may become None");
    const at::Tensor& tensor = next.toTensor();
    const TensorView home = builder_.read(carried[i].toTensor());
    require(is_plannable(next) && is_whole(tensor), "a trip hands on only a part of a tensor");
    require(tensor.scalar_type() == home.dtype && same_layout(spec_of(tensor), home),
            "a carried tensor changes its dtype, shape or strides");
    require(!trace.buffer(home).overwritten, "the body writes to a carried tensor");
    require(std::ranges::none_of(handed, [&](const auto& other) { return other.first.is_alias_of(tensor); }),
            "two carried tensors share storage");
    require(builder_.made_in_loop(tensor).has_value(), "a trip hands on a tensor that it did not make");
    handed.emplace_back(tensor, home);
  }

  std::vector<TensorView> stores;
  for (const auto& [list, tensor] : rolled_->appends) {
    require(std::ranges::none_of(rolled_->read_lists, [&](const c10::IValue& other) { return other.is(list); }),
            "the body reads a list that it appends to");
    require(std::ranges::count_if(rolled_->appends,
                                  [&](const auto& other) { return other.second.is_alias_of(tensor); }) == 1,
            "the body appends one storage twice");
    require(is_plain(tensor), "the body appends a tensor that is not dense");
    const TensorView made =
        require_value(builder_.made_in_loop(tensor), "the body appends a tensor that it did not make");
    TensorView store = trace.allocate(contiguous_spec(made.dtype, {trips, made.numel()})).select(0, 0);
    store.step = made.numel();
    builder_.copy(made, store);
    stores.push_back(store);
  }
  for (const auto& [tensor, home] : handed) {
    builder_.overwrite(builder_.read(tensor), home);
  }
  builder_.end_loop();

  for (const auto& [tensor, home] : handed) {
    builder_.rebind(tensor, home, /*borrowed=*/false);
  }
  collect(stores, trips);
  move(rebind);
}

void Tracer::collect(const std::vector<TensorView>& stores, int64_t trips) {
  for (int64_t trip = 0; trip < trips && !stores.empty(); ++trip) {
    for (size_t i = 0; i < stores.size(); ++i) {
      const auto& [list, last] = rolled_->appends[i];
      // The last item is the body's own tensor, since the loop may also hand that on.
      const at::Tensor item =
          trip + 1 == trips ? last
                            : make_header(hollow_storage(stores[i].span_bytes()), spec_of(last), last.storage_offset());
      TensorView start = stores[i];
      start.offset = trip * start.step;
      builder_.rebind(item, start, /*borrowed=*/true);
      list.toList().push_back(item);
    }
  }
}

bool Tracer::roll(Position head, int64_t trips) {
  const Position exit = code_.instructions[head].target;
  const Values& carried = code_.instructions[exit - 2].outputs;
  c10::SmallVector<Environment::Slot, 4> before;
  for (const ValueId id : carried) {
    before.push_back(environment_.slot(id));
  }
  const size_t unrolled = unrolled_;
  builder_.current = nullptr;
  const bool done = !builder_.attempt([&] { trace_body(head, trips); });
  if (!done) {
    unrolled_ = unrolled;
    for (size_t i = 0; i < carried.size(); ++i) {
      environment_.set(carried[i], std::move(before[i]));
    }
  }
  rolled_.reset();
  for (Position position = head; position < exit - 2; ++position) {
    std::ranges::for_each(code_.instructions[position].outputs, [&](ValueId id) { environment_.forget(id); });
  }
  return done;
}

}  // namespace stillrun
