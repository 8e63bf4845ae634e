#pragma once

#include "ops/kernels/kernel.h"
#include "runtime/plan/arena_layout.h"
#include "runtime/plan/processed_node.h"
#include "runtime/plan/signature.h"
#include "runtime/program/code.h"

namespace stillrun {

/// How to make the values that are live when a segment ends.
struct Results {
  struct Item {
    enum class Kind : uint8_t {
      Container,    ///< Built from its children.
      Constant,     ///< `value`.
      Entered,      ///< The entry `index` of the signature, as it came.
      Forwarded,    ///< The register `index`, as it was.
      Repeated,     ///< The same object as the item `index`.
      NewTensor,    ///< On the allocation `index`.
      ViewOfEntry,  ///< On the storage of the signature's entry `index`, with an offset from that tensor's.
    };

    Kind kind = Kind::Container;
    uint32_t index = 0;
    TensorSpec spec;
    int64_t offset = 0;
    c10::IValue value;
    IndexTable::Id sibling = 0;  ///< Of a new tensor: the first item on its allocation.
  };

  IndexTable table;
  std::vector<Item> items;            ///< By id.
  std::vector<IndexTable::Id> order;  ///< Children before their containers.
  std::vector<std::pair<ValueId, IndexTable::Id>> registers;
  std::vector<ValueId> dead;  ///< Registers that the segment was the last to read.
};

/// A tensor or number that a segment reads from outside.
struct Argument {
  IndexTable::Id id = 0;  ///< In the signature.
  bool written = false;
};

/// One segment at one signature: a flat array of kernel calls over an arena. Immutable once made.
struct Plan {
  /// An entry of the value table that lies `offset` bytes from the address `base`.
  struct Address {
    ValueIndex value = 0;
    uint32_t base = 0;  ///< An argument, or after those an allocation. Unused for the arena.
    int64_t offset = 0;
  };

  /// The nodes between `begin` and `end`, which have no kernel, repeat.
  struct Loop {
    uint32_t begin = 0, end = 0;
    int64_t trips = 0;
    std::vector<std::pair<ValueIndex, int64_t>> steps;  ///< The bytes by which values move on after each trip.
  };

  /// What `explain` tells of a node.
  struct Description {
    using Operand = std::pair<c10::ScalarType, Shape>;

    c10::SmallVector<const ops::Operator*, 4> operators;
    c10::SmallVector<Operand, 3> inputs;
    Operand output;
    std::string why_in_aten;
    bool is_on_rows = false;
  };

  Signature signature;
  Results results;
  Position end = 0;         ///< The first instruction that is not part of it.
  std::string why_it_ends;  ///< If that instruction is a call.

  std::vector<ProcessedNode> nodes;
  std::vector<Loop> loops;
  double elements = 0;  ///< That the nodes read and write over all trips: a rough measure of their work.
  std::vector<Argument> arguments;
  std::vector<size_t> allocations;  ///< The bytes of each storage that outlives the segment.

  std::vector<void*> values;  ///< The value table, with only the constants filled in.
  std::vector<Address> in_arena, in_call;
  size_t header_count = 0;

  std::vector<Lifetime> blocks;
  ArenaLayout layout;
  bool guarded = false;  ///< Each block ends with `kAlignment` bytes that no kernel may touch.

  std::vector<Description> descriptions;
  std::vector<kernels::KernelPtr> kernels;
  std::vector<ValueIndex> wide_inputs;  ///< Of the nodes with more inputs than fit inline.
  std::vector<c10::Storage> constants;
  size_t bytes = 0;  ///< An estimate of the memory that it alone holds.
};

}  // namespace stillrun
