#pragma once

#include <c10/util/flat_hash_map.h>

#include "ops/tensor/decline.h"
#include "ops/trace/trace.h"

namespace stillrun::ops {

/// Builds a trace while the model is run on hollow tensors.
///
/// A hollow tensor has eager's dtype, sizes and strides and a storage with no memory, so ATen's own view operators
/// work on it and aliases share a storage. The builder knows where the contents of each storage really are: in
/// which buffer, and in what layout. Constants are real tensors.
class Builder {
 public:
  Trace trace;

  /// The operator that emitted steps are credited to.
  const Operator* current = nullptr;

  /// The stand-in for a tensor that enters the plan, or for a number known only at run time if that is undefined.
  at::Tensor argument(const TensorSpec& spec, const at::Tensor& tensor);

  /// Whether it has met the tensor's storage before.
  bool knows(const at::Tensor& tensor) const { return places_.count(tensor.storage().unsafeGetStorageImpl()) != 0; }

  /// Takes in a tensor computed while planning.
  void adopt(const at::Tensor& tensor);

  /// Where the elements are now.
  TensorView read(const at::Tensor& tensor);

  bool is_constant(const at::Tensor& tensor);

  /// A tensor with the dense strides of `eager` whose elements are those of `value`, which covers a new temporary.
  at::Tensor publish(const TensorView& value, const TensorSpec& eager);
  at::Tensor publish(const TensorView& value) { return publish(value, value); }

  /// Writes `value` to the tensor. A temporary that is overwritten whole just takes over the buffer of `value`,
  /// which must cover a new one, so most in-place operators leave no trace.
  void assign(const at::Tensor& tensor, const TensorView& value);

  /// Gives the tensor's storage a buffer of its own in eager's layout, unless it is an argument's or a weight's.
  TensorView settle(const at::Tensor& tensor);

  /// The same elements in float32, as they were before they were rounded to half precision, if those are at hand.
  std::optional<at::Tensor> float32_copy_of(const at::Tensor& half);

  /// The two fill their storages, with the same strides.
  void set_float32_copy(const at::Tensor& half, const at::Tensor& wide);

  void emit(Step step);
  template <class Kind>
  void emit(Kind kind, Step::Inputs inputs, const TensorView& output) {
    emit(Step(std::move(kind), std::move(inputs), {output}));
  }
  void copy(const TensorView& from, const TensorView& to);
  void overwrite(const TensorView& from, const TensorView& to);

  /// A copy in a new temporary of that layout.
  TensorView copied(const TensorView& view, const TensorSpec& spec);

  /// The view or a copy of it, with that shape, or with stride 1 along that axis.
  TensorView reshaped(const TensorView& view, const Shape& shape);
  TensorView unit_along(const TensorView& view, int64_t axis);

  /// Between these, steps repeat, so a storage from outside cannot move to another buffer.
  void begin_loop(int64_t trips);
  void end_loop();
  bool in_loop() const { return loop_start_.has_value(); }

  /// Runs `build`. If that declines, its steps are dropped and all storages are where they were. Gives the reason.
  std::optional<std::string> attempt(c10::function_ref<void()> build);

  /// The tensor of the first trip, as one that moves `step` elements on with each.
  at::Tensor advancing(const at::Tensor& first, int64_t step);

  /// If the loop body made the tensor's storage, the whole of it, in eager's layout.
  std::optional<TensorView> made_in_loop(const at::Tensor& tensor);

  /// Declares that the tensor's storage lies at `start`. If that is `borrowed`, a write or an escape copies it first.
  void rebind(const at::Tensor& tensor, const TensorView& start, bool borrowed);

 private:
  struct Place {
    c10::Storage storage;  // Held so that its address is not used again.
    BufferId buffer = kNoBuffer;
    int64_t offset = 0, step = 0;
    bool borrowed = false;
    bool pinned = false;  // It stands for part of another storage, so it cannot move.
    size_t serial = 0;
    std::shared_ptr<const std::pair<TensorSpec, TensorView>> rearranged;  // Eager's layout and the real one.
    c10::Storage float32_copy;
  };

  Place& place(const at::Tensor& tensor);
  Place& add_place(const c10::Storage& storage, BufferId buffer);
  bool may_move(const Place& place) const;
  static void put(Place& place, const TensorView& value, const TensorSpec& eager);
  void move(Place& place, const TensorView& value, const TensorSpec& eager);  // `put`, which `attempt` can undo.

  ska::flat_hash_map<const c10::StorageImpl*, std::unique_ptr<Place>> places_;
  std::optional<size_t> loop_start_;             // The serial of the first place made in the loop.
  std::vector<std::pair<Place*, Place>> moves_;  // Each place that has moved, and what it was before.
  std::vector<BufferId> overwritten_;            // In the order in which they came to be so.
};

}  // namespace stillrun::ops
