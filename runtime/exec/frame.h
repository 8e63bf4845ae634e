#pragma once

#include "runtime/exec/arena.h"
#include "runtime/exec/interrupts.h"
#include "runtime/plan/plan.h"
#include "stillrun/report.h"

namespace stillrun {

/// The memory of one call: registers, an arena, and a value table for the plan that each segment last ran.
class Frame {
 public:
  /// A plan with this frame's addresses.
  struct Binding {
    std::shared_ptr<const Plan> plan;
    const std::byte* arena = nullptr;  ///< What `values` points into.
    bool bound = false;                ///< `values` belongs to the plan, and no loop was left half way.
    std::vector<void*> values;
    std::vector<at::Tensor> headers;
    int wasted_plans = 0;  ///< In this call. See `count_wasted_plan`.
  };

  explicit Frame(const Code& code);

  const c10::IValue* registers() const { return registers_.data(); }
  c10::IValue& operator[](ValueId id) { return registers_[id]; }
  void set(ValueId id, c10::IValue value);

  /// Lets go of all that a call left behind.
  void clear();

  Binding& binding(Position start);

  /// Notes that the binding's plan took longer to make than its work would have taken the interpreter.
  void count_wasted_plan(Binding& binding);

  /// Whether the plan's signature fits the registers. `run` must follow a success at once.
  bool fits(const Plan& plan, int threads);

  /// Runs the binding's plan, and stores its results in the registers. Any `steps` get the time of each node.
  void run(Binding& binding, std::span<Report::Step> steps, Interrupts& interrupts);

  size_t arena_bytes() const { return arena_.capacity(); }

  ops::Stack stack;          ///< For the fallback.
  size_t counted_bytes = 0;  ///< For the pool: what `arena_bytes` was when it last looked.

 private:
  void bind(Binding& binding, std::byte* arena);
  void bind_call(Binding& binding);
  template <bool kWatched>
  void evaluate(Binding& binding, std::byte* arena, std::span<Report::Step> steps, Interrupts& interrupts);
  void store_results(const Results& results);

  std::vector<c10::IValue> registers_;
  std::vector<ValueId> touched_;
  std::vector<uint8_t> is_touched_;
  std::vector<std::unique_ptr<Binding>> bindings_;  // By position.
  std::vector<Binding*> wasteful_;
  Arena arena_;

  // Used within one segment, and kept for their capacity.
  union Number {
    int64_t integer;
    double real;
  };
  std::vector<const c10::IValue*> found_;
  std::vector<std::byte*> bases_;
  std::vector<Number> numbers_;
  std::vector<void*> gathered_;
  std::vector<c10::Storage> allocations_;
  std::vector<c10::IValue> items_;
};

}  // namespace stillrun
