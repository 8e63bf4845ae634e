#pragma once

// What rules turn operators into, and what the planner rearranges: steps that read and write views of buffers.

#include <ATen/core/ivalue.h>

#include <variant>

#include "ops/kernels/movement.h"
#include "ops/kernels/reduce.h"
#include "ops/kernels/window.h"
#include "ops/tensor/tensor_view.h"

namespace c10 {
class OperatorHandle;
}

namespace stillrun::ops {

struct Operator;

/// All operands have one shape.
struct Pointwise {
  kernels::Program program;

  bool along_rows() const;
};

/// From the input to the output, which have one shape and dtype.
struct Copy {};

/// The inputs of a step with an epilogue. The last three may be absent; the addend has the output's shape.
enum EpilogueInput : uint8_t { kLeft, kRight, kScale, kBias, kAddend };

/// `activation(alpha * sum * scale + bias + beta * addend)`.
struct Epilogue {
  double alpha = 1, beta = 1;
  kernels::Activation activation;
};

/// A matrix product over any batch axes, which all operands have.
struct Product {
  bool blas = false;  ///< BLAS applies alpha and the addend, and nothing else of an epilogue.
  Epilogue epilogue;
};

/// The geometry of a window, less the sizes and strides that a step's views hold.
struct Sliding {
  kernels::Window::Pair size{1, 1}, stride{1, 1}, dilation{1, 1}, padding{0, 0};
};

struct Convolution {
  Sliding sliding;
  int64_t groups = 1;
  Epilogue epilogue;
};

struct Pool {
  kernels::Pool::Kind kind;
  Sliding sliding;
};

/// Of the input's last axis.
struct Reduce {
  kernels::Reduce::Kind kind;
};

/// The inputs are the table, the indices and, if `bag_size` is 0, the starts of the bags.
struct Gather {
  kernels::Gather::Kind kind;
  int64_t bag_size;
};

/// The inputs are q, k, v and perhaps a mask.
struct Attention {
  float scale = 1;
  bool causal = false;
  bool blind_gives_nan = false;  ///< For a query that sees no key, as `softmax` does.
};

/// An operator of ATen that writes to an argument. The inputs, then the outputs, fill the arguments at `positions`.
struct AtenCall {
  std::shared_ptr<const c10::OperatorHandle> op;
  std::vector<c10::IValue> arguments;
  c10::SmallVector<uint8_t, 8> positions;
};

/// The steps between the two run `trips` times. Loops do not nest.
struct LoopBegin {
  int64_t trips;
};
struct LoopEnd {};

struct Step {
  using Work = std::variant<Pointwise, Copy, Product, Convolution, Pool, Reduce, Gather, Attention, AtenCall, LoopBegin,
                            LoopEnd>;

  Work work;
  c10::SmallVector<TensorView, 2> inputs;
  c10::SmallVector<TensorView, 1> outputs;
  c10::SmallVector<const Operator*, 4> operators;  ///< Those of the model that it carries out.
  bool overwrites = false;                         ///< It changes values that other steps may read.

  template <class T>
  T* as() {
    return std::get_if<T>(&work);
  }
  template <class T>
  const T* as() const {
    return std::get_if<T>(&work);
  }

  /// Its inputs that are present, then its outputs.
  c10::SmallVector<TensorView*, 8> views();
  c10::SmallVector<const TensorView*, 8> views() const;

  /// It checks its data, so it must run even if nothing reads its result, and after the writes that precede it.
  bool may_raise() const { return as<Gather>() || as<AtenCall>(); }

  /// No step moves across a barrier.
  bool is_barrier() const { return overwrites || as<LoopBegin>() || as<LoopEnd>(); }

  /// Null unless it is a product or a convolution.
  Epilogue* epilogue();
  bool is_blas() const { return as<Product>() && as<Product>()->blas; }

  /// The axis of the output along which an epilogue's scale and bias run.
  int64_t column_axis() const { return as<Convolution>() ? 1 : outputs[0].rank() - 1; }

  /// Whether its kernel can take the strides of its views.
  bool strides_fit() const;

  /// Whether the output may be the very same elements as this input.
  bool may_overwrite(size_t input) const;
};

}  // namespace stillrun::ops
