#pragma once

// The IR: nodes in blocks, over values that are each defined once.

#include <ATen/core/interned_strings.h>
#include <ATen/core/jit_type.h>

#include "ops/lowering/operator.h"

namespace stillrun {

using ObjectPtr = c10::intrusive_ptr<c10::ivalue::Object>;
using ValueId = uint32_t;
using Values = c10::SmallVector<ValueId, 4>;

struct Node;

struct Block {
  Values parameters;
  std::vector<Node> nodes;
  Values results;
};

struct Node {
  enum class Kind : uint8_t {
    Call,
    GetAttr,  ///< Inputs: the object.
    SetAttr,  ///< Inputs: the object and the value.
    If,       ///< Inputs: the condition. Two blocks.
    Loop,  ///< Inputs: most trips, condition, carried. The block takes (counter, carried), gives (condition, carried).
  };

  Kind kind = Kind::Call;
  Values inputs, outputs;
  std::shared_ptr<const ops::Operator> op;  ///< Of a Call.
  std::string attribute;
  std::vector<Block> blocks;
};

struct Value {
  c10::TypePtr type;
  std::optional<c10::IValue> constant;  ///< A constant has no node.
};

/// One method of a model, with `self` a constant.
struct Graph {
  c10::FunctionSchema schema;
  std::vector<Value> values;
  Block body;

  ValueId add(Value value) {
    values.push_back(std::move(value));
    return static_cast<ValueId>(values.size() - 1);
  }
};

/// Calls `visit` on each node, before those in its blocks.
template <class BlockType, class Visit>
void for_each_node(BlockType& block, const Visit& visit) {
  for (auto& node : block.nodes) {
    visit(node);
    for (auto& inner : node.blocks) {
      for_each_node(inner, visit);
    }
  }
}

/// Whether a value of this type can be written, or holds something that can.
bool is_mutable(const c10::TypePtr& type);

bool holds_tensors(const c10::TypePtr& type);

/// Marks all the values that the marked ones reach along `edges`.
void spread(std::vector<bool>& marked, const std::vector<Values>& edges);

}  // namespace stillrun
