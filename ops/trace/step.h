#pragma once

// What rules turn operators into, and what the planner rearranges: steps that read and write views of buffers.
// Each kind of step has a file in ops/steps/.

#include <c10/util/FunctionRef.h>

#include <concepts>
#include <iosfwd>

#include "ops/kernels/kernel.h"
#include "ops/tensor/tensor_view.h"

namespace stillrun::ops {

class Contraction;
struct Operator;
struct Step;
struct Trace;

/// What the kernels of one plan are made for.
struct Lowering {
  const Trace& trace;
  kernels::Target target;
  c10::function_ref<bool(const TensorView&, const kernels::PanelLayout&)> is_held_in_panels;

  /// In which a kernel that asks for those panels of a constant gets them.
  c10::function_ref<kernels::Encoding(const TensorView&, const kernels::PanelLayout&)> encoding_of;
  bool allows_winograd = true;
  size_t headers = 0;  ///< The tensor headers that the kernels so far need of a frame.
};

/// A kind of step, with its parameters. Each default is the safe answer, so a kind overrides only what it can promise.
class Work {
 public:
  virtual ~Work() = default;

  /// The `kKind` of its class.
  const char* kind() const { return kind_; }

  /// Whether the step has the number, dtypes and shapes of operands that this kind is defined for.
  virtual bool operands_fit(const Step& step) const = 0;

  /// Whether its kernel can take the strides of the step's views. By default they must be contiguous.
  virtual bool strides_fit(const Step& step) const;

  /// Whether the output may be the very same elements as this input.
  virtual bool may_overwrite(const Step& /*step*/, size_t /*input*/) const { return false; }

  /// It checks its data, so it must run even if nothing reads its result, and after the writes that precede it.
  virtual bool may_raise() const { return true; }

  /// It may raise when it has written part of its output.
  virtual bool may_fail_midway() const { return may_raise(); }

  /// For `explain`: why the operator's own kernel did not take the call.
  virtual std::string_view why_in_aten() const { return {}; }

  /// Null unless it takes an epilogue.
  virtual Contraction* contraction() { return nullptr; }

  /// Its parameters, each after a space.
  virtual void print(std::ostream& /*out*/) const {}

  virtual kernels::KernelPtr lower(const Step& step, Lowering& lowering) const = 0;

 protected:
  explicit Work(const char* kind) : kind_(kind) {}
  Work(const Work&) = default;
  Work& operator=(const Work&) = default;

 private:
  const char* kind_;
};

struct Step {
  using Inputs = c10::SmallVector<TensorView, 2>;
  using Outputs = c10::SmallVector<TensorView, 1>;

  template <std::derived_from<Work> Kind>
  explicit Step(Kind kind, Inputs inputs = {}, Outputs outputs = {})
      : work(std::make_unique<Kind>(std::move(kind))), inputs(std::move(inputs)), outputs(std::move(outputs)) {}

  std::unique_ptr<Work> work;
  Inputs inputs;
  Outputs outputs;
  c10::SmallVector<const Operator*, 4> operators;  ///< Those of the model that it carries out.
  bool overwrites = false;                         ///< It changes values that other steps may read.

  /// Null if it is of another kind.
  template <class Kind>
  Kind* as() const {
    return work && work->kind() == Kind::kKind ? static_cast<Kind*>(work.get()) : nullptr;
  }

  /// Its inputs that are present, then its outputs.
  c10::SmallVector<TensorView*, 8> views();
  c10::SmallVector<const TensorView*, 8> views() const;

  /// No step moves across a barrier: a write in place, or a step with no operands, such as the end of a loop.
  bool is_barrier() const { return overwrites || outputs.empty(); }

  bool may_raise() const { return work->may_raise(); }
  bool strides_fit() const { return work->strides_fit(*this); }
  bool may_overwrite(size_t input) const { return work->may_overwrite(*this, input); }

  /// Whether it has that many inputs, present or not, and one output.
  bool has_inputs(size_t count) const { return inputs.size() == count && outputs.size() == 1; }
};

}  // namespace stillrun::ops
