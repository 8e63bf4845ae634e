#pragma once

#include "ops/lowering/builder.h"
#include "runtime/plan/plan.h"

namespace stillrun {

/// The buffers that a call supplies: one for each of the plan's arguments, then one for each allocation.
using Boundary = std::vector<BufferId>;

/// What the registers hold while a segment is traced. A value from outside is looked at only when an instruction
/// needs it, and what was seen then joins the signature.
class Environment {
 public:
  /// A register's value: known, with hollow tensors, or still that of a source outside.
  using Slot = std::variant<c10::IValue, Location>;

  Environment(const Code& code, const c10::IValue* registers, Signature& signature);

  ops::Builder& builder() { return builder_; }

  /// The instruction being traced lies in a loop whose trips run one at a time, each with its own look at the
  /// signature.
  bool runs_on_each_trip = false;

  Slot slot(ValueId id) const;
  void set(ValueId id, Slot slot) { slots_[id] = std::move(slot); }
  void forget(ValueId id) { slots_.erase(id); }

  /// What a reader makes of a number that only the call knows: nothing, or a hollow tensor of rank 0.
  enum class Numbers : uint8_t { Unknown, AsTensors };

  /// Nothing if only the call can know it.
  std::optional<c10::IValue> read(ValueId id, Numbers numbers = Numbers::Unknown);

  /// Whether the register holds a tensor from outside, told without adding to the signature.
  bool is_unread_tensor(ValueId id) const;

  /// Whether the segment made this container, and so may edit it.
  bool owns(const c10::IValue& container) const { return !entered_.count(container.internalToPointer()); }

  /// Ends the segment: fills in the plan's arguments, allocations and results.
  Boundary close(Position end, Plan& plan);

  /// Adds to the signature whatever the trace relied on of arguments sharing storage.
  void record_sharing();

 private:
  std::optional<c10::IValue> enter(const Location& source, bool specialized, Numbers numbers);
  c10::IValue stand_in(IndexTable::Id id, const c10::IValue& value, bool pinned);
  Results::Item describe(IndexTable::Id id, const at::Tensor& tensor, Plan& plan, Boundary& boundary);
  void add_result(ValueId id, const c10::IValue& value, Plan& plan, Boundary& boundary);

  const Code& code_;
  const c10::IValue* registers_;
  Signature& signature_;
  ops::Builder builder_;
  ska::flat_hash_map<ValueId, Slot> slots_;

  std::map<std::tuple<const void*, ValueId, bool>, c10::IValue> stand_ins_;  // By source, and whether it is pinned.
  ska::flat_hash_map<const void*, IndexTable::Id> entered_;                  // The entry behind each stand-in.
  std::vector<c10::IValue> keep_alive_;                                      // So that those addresses stay unique.
  std::map<BufferId, IndexTable::Id> arguments_;
  std::vector<ValueId> sources_;
  ska::flat_hash_map<const void*, IndexTable::Id> described_;  // The first item of the results for each object.
  ska::flat_hash_map<BufferId, std::pair<uint32_t, IndexTable::Id>> allocations_;  // Each with its first item.
};

}  // namespace stillrun
