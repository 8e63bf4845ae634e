#pragma once

#include "ops/tensor/tensor_view.h"
#include "runtime/plan/index_table.h"
#include "runtime/program/graph.h"

namespace stillrun {

/// Where a value enters a segment: a register, or a slot of one of the model's objects.
struct Location {
  ValueId index = 0;
  ObjectPtr object;

  const c10::IValue& in(const c10::IValue* registers) const {
    return object ? object->getSlot(index) : registers[index];
  }
};

/// All that a plan assumed. It names only the values that the planner looked at.
struct Signature {
  struct Leaf {
    enum class Kind : uint8_t {
      Tensor,  ///< Plain, and of this spec.
      Value,   ///< Identical to this value.
      Number,  ///< An int if this value is one, and else a float.
      Opaque,  ///< Neither None nor a plain tensor. Only the fallback touches it.
      Long,    ///< A container with more items than this value. Only the fallback touches it.
    };

    IndexTable::Id id = 0;
    Kind kind = Kind::Opaque;
    TensorSpec spec;
    c10::IValue value;
  };

  struct Sharing {
    IndexTable::Id a, b;
    bool same_storage;
  };

  IndexTable table;
  std::vector<std::pair<Location, IndexTable::Id>> roots;
  std::vector<Leaf> leaves;
  std::vector<Sharing> sharing;
  c10::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();
  int threads = 1;

  /// On success `found`, which has room for `table.size()`, points at the value of each entry.
  bool matches(const c10::IValue* registers, int thread_count, const c10::IValue** found) const;
};

/// A plain tensor that is not a Python number in disguise.
bool is_plannable(const c10::IValue& value);

}  // namespace stillrun
