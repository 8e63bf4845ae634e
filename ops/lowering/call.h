#pragma once

#include "ops/lowering/builder.h"
#include "ops/lowering/operator.h"
#include "ops/tensor/header.h"
#include "ops/tensor/layout.h"

namespace stillrun::ops {

/// What a rule sees of one call. Its tensors are plain: hollow or constant. A number that is known only at run time
/// is a hollow tensor of rank 0.
struct Call {
  const Operator& op;
  Builder& builder;
  Stack& arguments;
  c10::ArrayRef<bool> used;  ///< Whether anything reads each result.
  bool blas_only = false;
  bool is_widened = false;  ///< Its tensors were halves. They are float32 now, but for those that kernels widen.
  Stack results;

  bool has(std::string_view name) const { return op.schema->argumentIndexWithName(name).has_value(); }

  /// None if the schema has no such argument.
  const c10::IValue& operator[](std::string_view name) const;
  const c10::IValue& operator[](size_t index) const { return arguments[index]; }
  const c10::IValue& operator[](int index) const { return arguments[index]; }

  /// Declines for an overload that has no tensor there, as many names also serve lists and numbers.
  const at::Tensor& tensor(size_t index) const;

  /// Declines unless the value is a float32 tensor with elements.
  TensorView floats(const c10::IValue& value) const;

  /// The same for what a kernel reads in panels or as a cache, which a widened call may have in half precision.
  TensorView weight(const c10::IValue& value) const;

  /// The same for a constant with one value per channel, or the absent view for None.
  TensorView per_channel(const c10::IValue& value, int64_t channels) const;

  /// Runs the operator itself on the arguments.
  void replay();

  void give(c10::IValue result) { results.push_back(std::move(result)); }
  void give(const TensorView& value, const TensorSpec& eager) { give(builder.publish(value, eager)); }
  void give_contiguous(const TensorView& value) { give(value, contiguous_spec(value.dtype, value.shape)); }

  /// Writes a new value to the first argument and gives that. Declines where eager looks for overlap and finds it.
  void give_in_place(const TensorView& value);
};

/// Declines unless the value is a real number.
c10::Scalar to_real(const c10::IValue& value);

/// A tensor of rank 0. Declines a number that the dtype cannot hold, for which ATen raises.
at::Tensor to_tensor(const c10::Scalar& number, c10::ScalarType dtype);

/// Declines a finite number that float32 cannot hold, for which ATen raises.
float to_float(const c10::Scalar& number);

}  // namespace stillrun::ops
