#include <ATen/core/class_type.h>

#include "runtime/program/builder.h"
#include "runtime/program/text.h"
#include "runtime/program/tokens.h"

namespace stillrun {
namespace {

c10::TypePtr read_type(Tokens& tokens) {
  static const Types kSimple = {c10::TensorType::get(), c10::IntType::get(),       c10::FloatType::get(),
                                c10::BoolType::get(),   c10::ComplexType::get(),   c10::NumberType::get(),
                                c10::StringType::get(), c10::DeviceObjType::get(), c10::NoneType::get()};
  const std::string_view name = tokens.word();
  for (const c10::TypePtr& type : kSimple) {
    if (type->annotation_str() == name) {
      return type;
    }
  }
  Types parts;
  tokens.list("[", "]", [&] {
    if (tokens.take("(")) {
      tokens.expect(")");  // Tuple[()]
    } else {
      parts.push_back(read_type(tokens));
    }
  });
  if (name == "Tuple") {
    return c10::TupleType::create(parts);
  }
  if (name == "List" && parts.size() == 1) {
    return c10::ListType::create(parts[0]);
  }
  if (name == "Optional" && parts.size() == 1) {
    return c10::OptionalType::create(parts[0]);
  }
  if (name == "Dict" && parts.size() == 2) {
    return c10::DictType::create(parts[0], parts[1]);
  }
  tokens.refuse("expected a type");
}

class Parser {
 public:
  Parser(std::string_view text, c10::ArrayRef<at::Tensor> tensors) : tokens_(text), tensors_(tensors) {}

  Program read(const ObjectPtr& objects) {
    while (tokens_.peek() == "attribute" || tokens_.peek() == "object") {
      const bool has_text = tokens_.word() == "attribute";
      const std::string name = tokens_.string();
      check(has_text || (objects && objects->type()->hasAttribute(name)), "there is no such object");
      const c10::TypePtr type = has_text ? read_type(tokens_) : objects->type()->getAttribute(name);
      builder_.add_attribute(name, type, has_text ? read_literal(type) : objects->getAttr(name));
    }
    tokens_.expect("method");
    check(tokens_.string() == "forward", "expected the method forward");
    tokens_.list("(", ")", [&] {
      const std::string_view label = tokens_.word();
      const std::string name = tokens_.string();
      bind({label}, {builder_.parameter(name, read_type(tokens_))});
    });
    const Values results = read_block();
    check(results.size() == 1 && tokens_.at_end(), "expected one result, and then the end");
    return builder_.finish(results[0]);
  }

 private:
  using Labels = std::vector<std::string_view>;

  void check(bool holds, const char* fault) const {
    if (!holds) {
      tokens_.refuse(fault);
    }
  }

  c10::IValue read_literal(const c10::TypePtr& type) {
    switch (type->kind()) {
      case c10::TypeKind::TensorType: {
        const auto index = static_cast<size_t>(tokens_.integer());
        check(index < tensors_.size(), "there is no such tensor");
        return tensors_[index];
      }
      case c10::TypeKind::IntType:
        return tokens_.integer();
      case c10::TypeKind::FloatType:
        return tokens_.real();
      case c10::TypeKind::BoolType:
        return tokens_.take("True") || (tokens_.expect("False"), false);
      case c10::TypeKind::StringType:
        return tokens_.string();
      case c10::TypeKind::DeviceObjType:
        return c10::Device(tokens_.string());
      case c10::TypeKind::OptionalType:
        return tokens_.take("None") ? c10::IValue() : read_literal(type->containedType(0));
      case c10::TypeKind::ListType: {
        const c10::impl::GenericList list(type->containedType(0));
        tokens_.list("(", ")", [&] { list.push_back(read_literal(type->containedType(0))); });
        return list;
      }
      case c10::TypeKind::TupleType:
        return c10::ivalue::Tuple::create(read_fields(type->containedTypes()));
      case c10::TypeKind::ComplexType: {
        const std::vector<c10::IValue> parts = read_fields({c10::FloatType::get(), c10::FloatType::get()});
        return c10::complex(parts[0].toDouble(), parts[1].toDouble());
      }
      default:
        check(type->kind() == c10::TypeKind::NoneType && tokens_.take("None"), "expected a value of that type");
        return {};
    }
  }

  std::vector<c10::IValue> read_fields(c10::ArrayRef<c10::TypePtr> types) {
    std::vector<c10::IValue> fields;
    tokens_.list("(", ")", [&] {
      check(fields.size() < types.size(), "a tuple has too many items");
      fields.push_back(read_literal(types[fields.size()]));
    });
    check(fields.size() == types.size(), "a tuple has too few items");
    return fields;
  }

  void bind(const Labels& labels, const Values& values) {
    check(labels.size() == values.size(), "a node has another number of results");
    for (size_t i = 0; i < labels.size(); ++i) {
      check(values_.emplace(labels[i], values[i]).second, "a value is defined twice");
    }
  }

  ValueId read_value() {
    const auto found = values_.find(tokens_.word());
    check(found != values_.end(), "a value is not defined");
    return found->second;
  }

  Values read_values() {
    Values values;
    tokens_.list("(", ")", [&] { values.push_back(read_value()); });
    return values;
  }

  /// Gives its results. The builder limits how deep blocks nest.
  Values read_block() {
    tokens_.expect("{");
    while (!tokens_.take("}")) {
      Labels labels;
      if (tokens_.peek().starts_with('%')) {
        do {
          labels.push_back(tokens_.word());
        } while (tokens_.take(","));
        tokens_.expect("=");
      }
      bind(labels, read_node());
    }
    return read_values();
  }

  Values read_node() {
    if (tokens_.take("call")) {
      const std::string name(tokens_.word());
      const Values inputs = read_values();
      return builder_.call(name, inputs, tokens_.take("at") ? tokens_.string() : "");
    }
    if (tokens_.take("constant")) {
      return {builder_.constant(read_literal(read_type(tokens_)))};
    }
    if (tokens_.take("get")) {
      tokens_.expect("%0");
      return {builder_.attribute(tokens_.string())};
    }
    if (tokens_.take("list")) {
      const c10::TypePtr element = read_type(tokens_);
      return {builder_.list(element, read_values())};
    }
    if (tokens_.take("if")) {
      builder_.begin_branch(read_value());
      builder_.begin_else(read_block());
      tokens_.expect("else");
      return builder_.end_branch(read_block());
    }
    tokens_.expect("loop");
    const Values parameters = builder_.begin_loop(read_values());
    Labels labels;
    tokens_.list("(", ")", [&] { labels.push_back(tokens_.word()); });
    bind(labels, parameters);
    return builder_.end_loop(read_block());
  }

  Tokens tokens_;
  c10::ArrayRef<at::Tensor> tensors_;
  ProgramBuilder builder_;
  std::unordered_map<std::string_view, ValueId> values_;
};

}  // namespace

Program parse_program(std::string_view text, c10::ArrayRef<at::Tensor> tensors, const ObjectPtr& objects) {
  return Parser(text, tensors).read(objects);
}

c10::TypePtr parse_type(std::string_view text) {
  Tokens tokens(text);
  return read_type(tokens);
}

}  // namespace stillrun
