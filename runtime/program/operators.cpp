#include "runtime/program/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/interned_strings.h>

#include "runtime/program/deep_copy.h"

namespace stillrun {
namespace {

using ops::Stack;
using Run = std::function<void(Stack&)>;

bool is_builtin(c10::Symbol name) {
  return name.is_aten() || name.is_prim();
}

/// A library may withdraw its operator or define it anew, and a handle would then call whatever took its memory.
Run by_name(const c10::FunctionSchema& schema) {
  return [schema](Stack& stack) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
    TORCH_CHECK(op, "stillrun: the model calls ", schema.operator_name(), ", which is no longer registered");
    TORCH_CHECK(op->schema() == schema, "stillrun: the model calls ", schema, ", which has since become ", op->schema(),
                ". Compile the model again");
    op->callBoxed(stack);
  };
}

ops::Operator structural(c10::Symbol name, size_t inputs, Run run) {
  ops::Operator op{.name = name, .run = std::move(run), .pure = true};
  op.access.assign(inputs, {.aliased = true});
  ops::attach_rule(op);
  return op;
}

}  // namespace

void describe_by_schema(ops::Operator& op, const c10::FunctionSchema& schema, size_t inputs) {
  const std::string_view name = op.name.toUnqualString();
  const bool builtin = is_builtin(op.name);
  const bool unknown = schema.aliasAnalysis() == c10::AliasAnalysisKind::CONSERVATIVE;
  op.schema = builtin ? std::shared_ptr<const c10::FunctionSchema>(std::shared_ptr<void>(), &schema)
                      : std::make_shared<const c10::FunctionSchema>(schema);
  op.access.resize(inputs);
  for (size_t i = 0; i < inputs; ++i) {
    const c10::AliasInfo* alias = i < schema.arguments().size() ? schema.arguments()[i].alias_info() : nullptr;
    op.access[i].written = alias ? alias->isWrite() : unknown && !builtin;
    op.access[i].aliased = alias || !builtin || !op.is_dispatched;
  }
  op.pure = builtin && !unknown && !schema.is_mutable() && !name.starts_with("is_autocast") &&
            !name.starts_with("get_") && name != "is_grad_enabled" && !schema.argumentIndexWithName("running_mean");
}

ops::Operator dispatched_operator(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  ops::Operator op{.name = c10::Symbol::fromQualString(schema.name()), .is_dispatched = true};
  op.run = is_builtin(op.name) ? Run([handle](Stack& stack) { handle.callBoxed(stack); }) : by_name(schema);
  describe_by_schema(op, schema, schema.arguments().size());
  op.pure = op.pure && !schema.returns().empty() && !handle.hasTag(at::Tag::nondeterministic_seeded);
  ops::attach_rule(op);
  return op;
}

ops::Operator list_operator(const c10::TypePtr& element, size_t count) {
  return structural(c10::prim::ListConstruct, count, [element](Stack& stack) {
    const c10::impl::GenericList list(element);
    list.reserve(stack.size());
    std::ranges::for_each(stack, [&](c10::IValue& item) { list.push_back(std::move(item)); });
    stack.assign(1, list);
  });
}

ops::Operator dict_operator(const c10::TypePtr& type, size_t count) {
  return structural(c10::prim::DictConstruct, count, [type](Stack& stack) {
    const c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
    for (size_t i = 0; i < stack.size(); i += 2) {
      dict.insert_or_assign(stack[i], stack[i + 1]);
    }
    stack.assign(1, dict);
  });
}

ops::Operator tuple_operator(const c10::TypePtr& type, size_t count) {
  const c10::TypePtr named = type->expectRef<c10::TupleType>().name() ? type : nullptr;
  return structural(c10::prim::TupleConstruct, count, [named](Stack& stack) {
    c10::IValue tuple = named ? c10::ivalue::Tuple::createNamed(stack, named) : c10::ivalue::Tuple::create(stack);
    stack.assign(1, tuple);
  });
}

ops::Operator unpack_operator(c10::Symbol name, size_t count) {
  return structural(name, 1, [count](Stack& stack) {
    const c10::IValue whole = std::move(stack[0]);
    const c10::ArrayRef<c10::IValue> items =
        whole.isTuple() ? whole.toTupleRef().elements().asArrayRef() : whole.toListRef();
    TORCH_CHECK_VALUE(items.size() == count, "expected ", count, " values to unpack, but got ", items.size());
    stack.assign(items.begin(), items.end());
  });
}

ops::Operator copy_operator() {
  return {.name = c10::Symbol::prim("copy"),
          .run = [](Stack& stack) { stack.back() = DeepCopy()(stack.back()); },
          .access = {ops::Operator::Access()}};
}

}  // namespace stillrun
