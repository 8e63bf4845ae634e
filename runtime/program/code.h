#pragma once

#include "runtime/program/graph.h"

namespace stillrun {

/// A place in the code.
using Position = uint32_t;

struct Instruction {
  enum class Kind : uint8_t {
    Call,
    GetAttr,
    SetAttr,
    Move,      ///< Each output takes its input, all at once.
    Jump,      ///< To the target.
    Branch,    ///< To the target unless the input is true.
    LoopHead,  ///< Inputs: counter, most trips, condition. To the target, past the loop, unless another trip is due.
    LoopNext,  ///< Adds 1 to the counter, its input, and goes to the target, the head.
  };

  Kind kind = Kind::Call;
  Values inputs, outputs;
  Position target = 0;
  std::shared_ptr<const ops::Operator> op;
  std::string attribute;
  bool in_loop = false;  ///< It lies from the head of a loop to its LoopNext.
};

/// A graph with its blocks laid end to end, so that a segment can start at any position. Values are registers.
///
/// A loop is a Move to (counter, condition, carried), the head, the body, a Move to (condition, carried), the
/// LoopNext, and a Move from the carried values to the loop's outputs.
struct Code {
  struct Register {
    std::optional<c10::IValue> constant;
    Position defined = 0;    ///< The first position at which it has a value.
    Position last_read = 0;  ///< The last at which the value may be needed.
    bool read = false;
    bool specialized =
        false;  ///< Plans depend on its value, if that is a number: it decides a shape or a count of trips.
  };

  std::vector<Instruction> instructions;
  std::vector<Register> registers;
  Values parameters;
  ValueId result = 0;

  Position end() const { return static_cast<Position>(instructions.size()); }

  bool is_live(ValueId id, Position position) const {
    const Register& value = registers[id];
    return value.read && value.defined <= position && position <= value.last_read;
  }
};

Code flatten(const Graph& graph);

}  // namespace stillrun
