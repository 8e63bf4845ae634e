#pragma once

#include "runtime/plan/environment.h"
#include "runtime/weights/store.h"

namespace stillrun {

/// Runs code on hollow tensors. Arithmetic on sizes, containers, branches and views happen here and leave nothing
/// behind, and rules emit steps for the rest. It stops at the first instruction that needs real data.
class Tracer {
 public:
  Tracer(const Code& code, Environment& environment, WeightStore& weights, bool blas_only, bool rolls_loops)
      : code_(code),
        environment_(environment),
        builder_(environment.builder()),
        weights_(weights),
        blas_only_(blas_only),
        rolls_loops_(rolls_loops) {}

  /// Gives the position at which the segment ends.
  Position run(Position position);

  /// Why the call at that position is not part of it.
  const std::string& reason() const { return reason_; }

 private:
  /// The loop whose body is being traced once for all its trips.
  struct Rolled {
    int64_t trips = 0;
    ska::flat_hash_map<ValueId, int64_t> slopes;  // What each trip adds to the integers that follow the counter.
    std::vector<std::pair<c10::IValue, at::Tensor>> appends;  // To lists from outside the loop.
    std::vector<c10::IValue> read_lists, local_lists;
  };

  /// Each gives the next position, or nothing where the segment must end.
  std::optional<Position> advance(Position position);
  std::optional<Position> enter_loop(Position head);

  /// Gives false.
  bool decline(std::string_view reason);

  bool call(const Instruction& instruction);
  bool apply(const Instruction& instruction, ops::Stack& stack);
  bool fold(const ops::Operator& op, ops::Stack& stack);
  bool is_constant(const c10::IValue& value);
  bool get_attribute(const Instruction& instruction);
  void move(const Instruction& instruction);

  // In rolled_loops.cpp. They throw ops::Declined if the trips may differ in more than offsets.
  bool roll(Position head, int64_t trips);
  void trace_body(Position head, int64_t trips);
  void collect(const std::vector<TensorView>& stores, int64_t trips);
  bool apply_in_loop(const Instruction& instruction, ops::Stack& stack);
  bool follow_counter(const Instruction& instruction, ops::Stack& stack);
  int64_t slope(ValueId id) const;

  const Code& code_;
  Environment& environment_;
  ops::Builder& builder_;
  WeightStore& weights_;
  bool blas_only_;
  bool rolls_loops_;
  bool starts_in_loop_ = false;
  size_t unrolled_ = 0;  // Instructions traced again because a loop was unrolled.
  size_t folded_bytes_ = 0;
  std::optional<Rolled> rolled_;
  std::string reason_;
};

}  // namespace stillrun
