#pragma once

#include "runtime/program/primitives.h"
#include "runtime/program/program.h"

namespace stillrun {

/// Makes a program with one method, `forward`, node by node. It finds the type of each result, and refuses inputs of
/// the wrong type. Both the translation of an FX graph and the parser go through it.
class ProgramBuilder {
 public:
  static constexpr ValueId kSelf = 0;

  ProgramBuilder();

  const c10::TypePtr& type_of(ValueId id) const { return graph_.values.at(id).type; }

  void add_attribute(const std::string& name, const c10::TypePtr& type, c10::IValue value);

  ValueId parameter(const std::string& name, const c10::TypePtr& type);
  ValueId attribute(const std::string& name);

  /// A number, a string, a device or None. Whatever can be written must be an attribute.
  ValueId constant(const c10::IValue& value);

  /// `name` is a primitive, as "aten::size", or an overload of the dispatcher's, as "aten::relu.default".
  /// `origin` is the "file:line" in the model's code, or empty.
  Values call(const std::string& name, const Values& inputs, std::string origin);

  ValueId list(const c10::TypePtr& element, const Values& items);

  // A branch is `begin_branch`, `begin_else` and `end_branch`, each after the first with the results of a block.
  void begin_branch(ValueId condition);
  void begin_else(const Values& results);
  Values end_branch(const Values& results);

  // These take and give the values that `Node::Kind::Loop` describes.
  Values begin_loop(const Values& inputs);
  Values end_loop(const Values& results);

  Program finish(ValueId result);

 private:
  Types types_of(const Values& values) const;
  Values define(const Types& types);
  Block& open_block() { return open_.empty() ? graph_.body : open_.back().blocks.back(); }
  Values append(Node node, const Types& results);
  void open(Node node);
  Node& innermost(Node::Kind kind, size_t blocks);
  Values close(const Types& results);

  c10::ClassTypePtr class_;
  std::vector<c10::IValue> attributes_;
  std::vector<c10::Argument> arguments_;
  Graph graph_;
  std::vector<Node> open_;  // The branches and loops around the next node.
};

}  // namespace stillrun
