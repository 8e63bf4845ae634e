#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "ops/trace/step.h"

namespace stillrun::ops {

/// A stretch of memory that steps read or write, in one dtype.
struct Buffer {
  enum class Kind : uint8_t {
    Temporary,  ///< In the arena.
    Result,     ///< Outlives the plan, so each call allocates it.
    Argument,   ///< A tensor that enters the plan. It may share storage with any other argument.
    Weight,     ///< A constant of the model.
    Folded,     ///< A constant of the plan, computed from shapes and weights.
  };

  Kind kind = Kind::Temporary;
  int64_t bytes = 0;
  at::Tensor tensor;         ///< A constant's is on its storage. An argument's is that of the call being planned.
  bool overwritten = false;  ///< Some element is written twice. Otherwise all writes precede all reads.

  /// Only steps see it, and each element keeps its first value.
  bool is_private() const { return kind == Kind::Temporary && !overwritten; }
  bool is_constant() const { return kind == Kind::Weight || kind == Kind::Folded; }
};

/// The straight-line program that a segment comes to at one signature.
struct Trace {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;

  /// The pairs of arguments of which it mattered whether they share storage, with the answer.
  std::map<std::pair<BufferId, BufferId>, bool> sharing;

  Buffer& buffer(const TensorView& view) { return buffers[view.buffer]; }
  const Buffer& buffer(const TensorView& view) const { return buffers[view.buffer]; }

  BufferId add(Buffer buffer);

  /// A new temporary for a dense tensor.
  TensorView allocate(const TensorSpec& spec);

  /// A view of a tensor that was computed while planning.
  TensorView fold(const at::Tensor& tensor);

  /// The values of a view, if they are known while planning.
  std::optional<at::Tensor> constant(const TensorView& view) const;

  /// The view holds each element of its buffer once.
  bool covers(const TensorView& view) const;

  /// Whether two buffers share storage. For arguments, the answer joins the signature.
  bool shares_storage(BufferId a, BufferId b);
};

/// A line for each buffer in use, then one for each step.
std::ostream& operator<<(std::ostream& out, const Trace& trace);

/// Throws, with the text of the trace, unless each step can run as it stands. `stage` names what made the trace so.
void verify(const Trace& trace, std::string_view stage);

}  // namespace stillrun::ops
