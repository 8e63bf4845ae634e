#include "ops/lowering/builder.h"

#include "ops/steps/copy.h"
#include "ops/steps/loop.h"
#include "ops/tensor/header.h"
#include "ops/tensor/layout.h"

namespace stillrun::ops {
namespace {

/// All the elements of a tensor's storage, as one row.
TensorSpec storage_spec(const at::Tensor& tensor) {
  return contiguous_spec(tensor.scalar_type(), {static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize())});
}

}  // namespace

Builder::Place& Builder::add_place(const c10::Storage& storage, BufferId buffer) {
  auto place = std::make_unique<Place>(Place{.storage = storage, .buffer = buffer, .serial = places_.size()});
  return *(places_[storage.unsafeGetStorageImpl()] = std::move(place));
}

Builder::Place& Builder::place(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  if (const auto found = places_.find(storage.unsafeGetStorageImpl()); found != places_.end()) {
    return *found->second;
  }
  return add_place(storage, trace.add({Buffer::Kind::Weight, static_cast<int64_t>(storage.nbytes()), tensor}));
}

bool Builder::may_move(const Place& place) const {
  const Buffer::Kind kind = trace.buffers[place.buffer].kind;
  return (kind == Buffer::Kind::Temporary || kind == Buffer::Kind::Folded) && !place.pinned &&
         place.serial >= loop_start_.value_or(0);
}

void Builder::move(Place& place, const TensorView& value, const TensorSpec& eager) {
  moves_.emplace_back(&place, place);
  put(place, value, eager);
}

void Builder::put(Place& place, const TensorView& value, const TensorSpec& eager) {
  place.buffer = value.buffer;
  place.offset = value.offset;
  place.borrowed = false;
  place.float32_copy = {};
  place.rearranged =
      same_layout(value, eager) ? nullptr : std::make_shared<std::pair<TensorSpec, TensorView>>(eager, value);
}

at::Tensor Builder::argument(const TensorSpec& spec, const at::Tensor& tensor) {
  at::Tensor hollow = make_header(hollow_storage(spec.span_bytes()), spec);
  add_place(hollow.storage(), trace.add({Buffer::Kind::Argument, spec.span_bytes(), tensor}));
  return hollow;
}

void Builder::adopt(const at::Tensor& tensor) {
  if (!knows(tensor)) {
    add_place(tensor.storage(), trace.fold(tensor).buffer).borrowed = true;
  }
}

TensorView Builder::read(const at::Tensor& tensor) {
  const Place& at = place(tensor);
  TensorView view{spec_of(tensor), at.buffer, at.offset + tensor.storage_offset(), at.step};
  if (!at.rearranged) {
    return view;
  }
  auto moved = relocate(view, at.rearranged->first, at.rearranged->second);
  return moved ? std::move(*moved) : settle(tensor);
}

bool Builder::is_constant(const at::Tensor& tensor) {
  const Place& at = place(tensor);
  return trace.buffers[at.buffer].is_constant() && trace.buffers[at.buffer].tensor.is_alias_of(tensor);
}

at::Tensor Builder::publish(const TensorView& value, const TensorSpec& eager) {
  at::Tensor hollow = make_header(hollow_storage(eager.span_bytes()), eager);
  put(add_place(hollow.storage(), value.buffer), value, eager);
  return hollow;
}

void Builder::assign(const at::Tensor& tensor, const TensorView& value) {
  Place& at = place(tensor);
  const TensorSpec eager = spec_of(tensor);
  if (may_move(at) && eager.is_dense() && static_cast<size_t>(eager.span_bytes()) == at.storage.nbytes()) {
    move(at, value, eager);
    return;
  }
  overwrite(value, settle(tensor));
}

TensorView Builder::settle(const at::Tensor& tensor) {
  Place& at = place(tensor);
  if (at.rearranged || at.borrowed) {
    require(may_move(at), "inside a loop, it needs a copy of a tensor from outside the loop");
    const TensorSpec eager = at.rearranged ? at.rearranged->first : storage_spec(tensor);
    move(at, copied(at.rearranged ? at.rearranged->second : TensorView{eager, at.buffer, at.offset}, eager), eager);
  }
  return read(tensor);
}

std::optional<at::Tensor> Builder::float32_copy_of(const at::Tensor& half) {
  const Place& at = place(half);
  if (!at.float32_copy || in_loop() || trace.buffers[at.buffer].overwritten) {  // A later trip may write to it.
    return std::nullopt;
  }
  TensorSpec spec = spec_of(half);
  spec.dtype = c10::kFloat;
  return make_header(at.float32_copy, spec, half.storage_offset());
}

void Builder::set_float32_copy(const at::Tensor& half, const at::Tensor& wide) {
  Place& at = place(half);
  moves_.emplace_back(&at, at);
  at.float32_copy = in_loop() ? c10::Storage() : wide.storage();
}

void Builder::emit(Step step) {
  if (current) {
    step.operators.push_back(current);
  }
  trace.steps.push_back(std::move(step));
}

void Builder::copy(const TensorView& from, const TensorView& to) {
  if (to.numel() > 0) {
    emit(Copy(), {from}, to);
  }
}

void Builder::overwrite(const TensorView& from, const TensorView& to) {
  require(!trace.buffer(to).is_constant(), "it writes to a constant");
  if (!std::exchange(trace.buffer(to).overwritten, true)) {
    overwritten_.push_back(to.buffer);
  }
  if (to.numel() > 0) {
    emit(Copy(), {from}, to);
    trace.steps.back().overwrites = true;
  }
}

TensorView Builder::copied(const TensorView& view, const TensorSpec& spec) {
  TensorView result = trace.allocate(spec);
  copy(view, result);
  return result;
}

TensorView Builder::reshaped(const TensorView& view, const Shape& shape) {
  auto result = view.reshape(shape);
  return result ? std::move(*result) : copied(view, contiguous_spec(view.dtype, view.shape)).reshape(shape).value();
}

TensorView Builder::unit_along(const TensorView& view, int64_t axis) {
  if (view.is_unit(axis)) {
    return view;
  }
  Dims order = identity_order(view.rank());
  std::rotate(order.begin() + view.shape.axis(axis), order.begin() + view.shape.axis(axis) + 1, order.end());
  return copied(view, dense_spec(view.dtype, view.shape, order));
}

void Builder::begin_loop(int64_t trips) {
  require(!in_loop(), "it is a loop inside a loop");
  loop_start_ = places_.size();
  trace.steps.emplace_back(LoopBegin(trips));
}

void Builder::end_loop() {
  loop_start_.reset();
  trace.steps.emplace_back(LoopEnd());
}

std::optional<std::string> Builder::attempt(c10::function_ref<void()> build) {
  const auto steps = std::ssize(trace.steps);
  const size_t moves = moves_.size();
  const size_t overwritten = overwritten_.size();
  const std::optional<size_t> loop_start = loop_start_;
  try {
    build();
    return std::nullopt;
  } catch (const Declined& declined) {
    trace.steps.erase(trace.steps.begin() + steps, trace.steps.end());
    for (; moves_.size() > moves; moves_.pop_back()) {
      *moves_.back().first = std::move(moves_.back().second);
    }
    for (; overwritten_.size() > overwritten; overwritten_.pop_back()) {
      trace.buffers[overwritten_.back()].overwritten = false;
    }
    loop_start_ = loop_start;
    return declined.what();
  }
}

at::Tensor Builder::advancing(const at::Tensor& first, int64_t step) {
  const Place& whole = place(first);
  require(!whole.rearranged && !may_move(whole),
          "the loop indexes a tensor that it makes itself, or one that is not in eager's layout");
  at::Tensor hollow =
      make_header(hollow_storage(static_cast<int64_t>(whole.storage.nbytes())), spec_of(first), first.storage_offset());
  Place& part = add_place(hollow.storage(), whole.buffer);
  part.offset = whole.offset;
  part.step = whole.step + step;
  part.borrowed = whole.borrowed;
  part.pinned = true;
  return hollow;
}

std::optional<TensorView> Builder::made_in_loop(const at::Tensor& tensor) {
  if (!may_move(place(tensor))) {
    return std::nullopt;
  }
  return TensorView{storage_spec(tensor), settle(tensor).buffer};
}

void Builder::rebind(const at::Tensor& tensor, const TensorView& start, bool borrowed) {
  Place& at = knows(tensor) ? place(tensor) : add_place(tensor.storage(), start.buffer);
  move(at, start, start);
  at.borrowed = borrowed;
}

}  // namespace stillrun::ops
