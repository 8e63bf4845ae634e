#include "runtime/program/builder.h"

#include <ATen/core/class_type.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/program/nesting.h"

namespace stillrun {
namespace {

/// Tuples of tuples could otherwise double the work on their type with each node.
constexpr int kMaxTypeParts = 1 << 16;

bool is_within_limits(const c10::TypePtr& type, int depth, int& parts) {
  return ++parts <= kMaxTypeParts && depth <= kMaxNesting &&
         (type->kind() == c10::TypeKind::ClassType ||
          std::ranges::all_of(type->containedTypes(),
                              [&](const c10::TypePtr& inner) { return is_within_limits(inner, depth + 1, parts); }));
}

bool fits(const c10::TypePtr& given, const c10::TypePtr& wanted) {
  return given->isSubtypeOf(*wanted);
}

std::string listed(const Types& types) {
  return c10::TupleType::create(types)->str();
}

TypedOperator find_overload(const std::string& name, const std::string& overload, const Types& inputs) {
  const std::optional<c10::OperatorHandle> handle =
      c10::Dispatcher::singleton().findSchema({name, overload == "default" ? "" : overload});
  TORCH_CHECK_NOT_IMPLEMENTED(handle, "it calls the operator ", name,
                              ", which is not registered. Import or load the library that defines it first");
  const c10::FunctionSchema& schema = handle->schema();
  TORCH_CHECK_NOT_IMPLEMENTED(std::ranges::equal(inputs, schema.arguments(), fits, {}, &c10::Argument::type),
                              "it calls ", schema, " on ", listed(inputs));
  TypedOperator typed{dispatched_operator(*handle)};
  std::ranges::transform(schema.returns(), std::back_inserter(typed.results), &c10::Argument::type);
  return typed;
}

TypedOperator find_operator(const std::string& name, const Types& inputs) {
  if (const size_t dot = name.find('.'); dot != std::string::npos) {
    return find_overload(name.substr(0, dot), name.substr(dot + 1), inputs);
  }
  std::optional<TypedOperator> primitive = find_primitive(name, inputs);
  TORCH_CHECK_NOT_IMPLEMENTED(primitive, "it calls ", name, " on ", listed(inputs), ", which is no operator");
  return std::move(*primitive);
}

}  // namespace

ProgramBuilder::ProgramBuilder()
    : class_(c10::ClassType::create("Program", {}, /*is_module=*/true)), graph_{{"forward", "", {}, {}}} {
  graph_.add({class_});
}

void ProgramBuilder::add_attribute(const std::string& name, const c10::TypePtr& type, c10::IValue value) {
  class_->addAttribute(name, type);
  attributes_.push_back(std::move(value));
}

ValueId ProgramBuilder::parameter(const std::string& name, const c10::TypePtr& type) {
  arguments_.emplace_back(name, type);
  return graph_.body.parameters.emplace_back(define({type})[0]);
}

ValueId ProgramBuilder::attribute(const std::string& name) {
  return append({.kind = Node::Kind::GetAttr, .inputs = {kSelf}, .attribute = name}, {class_->getAttribute(name)})[0];
}

ValueId ProgramBuilder::constant(const c10::IValue& value) {
  TORCH_CHECK(value.isScalar() || value.isString() || value.isDevice() || value.isNone(), "a constant cannot be ",
              value.tagKind());
  return graph_.add({value.type(), value});
}

Values ProgramBuilder::call(const std::string& name, const Values& inputs, std::string origin) {
  TypedOperator typed = find_operator(name, types_of(inputs));
  if (!origin.empty()) {
    typed.op.origin = [origin = std::move(origin)] { return origin; };
  }
  return append({.inputs = inputs, .op = share(std::move(typed.op))}, typed.results);
}

ValueId ProgramBuilder::list(const c10::TypePtr& element, const Values& items) {
  for (const ValueId item : items) {
    TORCH_CHECK_NOT_IMPLEMENTED(fits(type_of(item), element), "it puts ", *type_of(item), " in a list of ", *element);
  }
  return append({.inputs = items, .op = share(list_operator(element, items.size()))},
                {c10::ListType::create(element)})[0];
}

void ProgramBuilder::begin_branch(ValueId condition) {
  TORCH_CHECK(type_of(condition)->kind() == c10::TypeKind::BoolType, "a condition is no bool");
  open({.kind = Node::Kind::If, .inputs = {condition}});
}

void ProgramBuilder::begin_else(const Values& results) {
  Node& node = innermost(Node::Kind::If, 1);
  node.blocks[0].results = results;
  node.blocks.emplace_back();
}

Values ProgramBuilder::end_branch(const Values& results) {
  Node& node = innermost(Node::Kind::If, 2);
  node.blocks[1].results = results;
  const Types first = types_of(node.blocks[0].results);
  TORCH_CHECK_NOT_IMPLEMENTED(are_equal(first, types_of(results)), "one branch gives ", listed(first),
                              " and the other ", listed(types_of(results)));
  return close(first);
}

Values ProgramBuilder::begin_loop(const Values& inputs) {
  Types types = types_of(inputs);
  TORCH_CHECK(types.size() >= 2 && are_equal({types[0], types[1]}, {c10::IntType::get(), c10::BoolType::get()}),
              "a loop has no count of trips or no condition");
  types.erase(types.begin() + 1);
  open({.kind = Node::Kind::Loop, .inputs = inputs});
  return open_block().parameters = define(types);
}

Values ProgramBuilder::end_loop(const Values& results) {
  Node& node = innermost(Node::Kind::Loop, 1);
  node.blocks[0].results = results;
  const Types wanted = types_of({node.inputs.begin() + 1, node.inputs.end()});
  TORCH_CHECK_NOT_IMPLEMENTED(are_equal(wanted, types_of(results)), "a loop starts with ", listed(wanted),
                              " and goes on with ", listed(types_of(results)));
  return close({wanted.begin() + 1, wanted.end()});
}

Program ProgramBuilder::finish(ValueId result) {
  TORCH_CHECK(open_.empty(), "a branch or a loop has no end");
  const ObjectPtr root = c10::ivalue::Object::create(class_, attributes_.size());
  for (size_t slot = 0; slot < attributes_.size(); ++slot) {
    root->setSlot(slot, attributes_[slot]);
  }
  Graph graph = graph_;
  graph.schema = {"forward", "", arguments_, {c10::Argument("", type_of(result))}};
  graph.values[kSelf].constant = root;
  graph.body.results = {result};
  verify(graph, "it was built");
  return {root, {std::move(graph)}};
}

Types ProgramBuilder::types_of(const Values& values) const {
  Types types;
  for (const ValueId id : values) {
    TORCH_CHECK(id != kSelf, "only an attribute can be read from the model itself");
    types.push_back(type_of(id));
  }
  return types;
}

Values ProgramBuilder::define(const Types& types) {
  Values values;
  for (const c10::TypePtr& type : types) {
    int parts = 0;
    TORCH_CHECK(is_within_limits(type, 0, parts), "containers nest more than ", kMaxNesting,
                " deep, or a tuple has over ", kMaxTypeParts, " parts");
    values.push_back(graph_.add({type}));
  }
  return values;
}

Values ProgramBuilder::append(Node node, const Types& results) {
  node.outputs = define(results);
  return open_block().nodes.emplace_back(std::move(node)).outputs;
}

void ProgramBuilder::open(Node node) {
  TORCH_CHECK(open_.size() < kMaxNesting, "branches and loops nest more than ", kMaxNesting, " deep");
  open_.emplace_back(std::move(node)).blocks.emplace_back();
}

Node& ProgramBuilder::innermost(Node::Kind kind, size_t blocks) {
  TORCH_CHECK(!open_.empty() && open_.back().kind == kind && open_.back().blocks.size() == blocks,
              "a block ends that never began");
  return open_.back();
}

Values ProgramBuilder::close(const Types& results) {
  Node node = std::move(open_.back());
  open_.pop_back();
  return append(std::move(node), results);
}

}  // namespace stillrun
