#include "runtime/graph/operators.h"

#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/jit_exception.h>

#include "runtime/graph/deep_copy.h"
#include "runtime/graph/origin.h"

namespace stillrun {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;
using ops::Stack;
using Run = std::function<void(Stack&)>;

/// Makes a tuple of the whole stack. The type is null unless the tuple has a name.
Run pack_tuple(const c10::TypePtr& named) {
  return [named](Stack& stack) {
    c10::IValue tuple = named ? c10::ivalue::Tuple::createNamed(stack, named) : c10::ivalue::Tuple::create(stack);
    stack.assign(1, tuple);
  };
}

Run unpack(size_t count) {
  return [count](Stack& stack) {
    const c10::IValue whole = std::move(stack[0]);
    const c10::ArrayRef<c10::IValue> items =
        whole.isTuple() ? whole.toTupleRef().elements().asArrayRef() : whole.toListRef();
    TORCH_CHECK_VALUE(items.size() == count, "expected ", count, " values to unpack, but got ", items.size());
    stack.assign(items.begin(), items.end());
  };
}

/// What builds or takes apart a container, for which TorchScript has no operator. Null for any other node.
Run structural(jit::Node* node) {
  switch (node->kind()) {
    case prim::ListConstruct:
      return [element = node->output()->type()->containedType(0)](Stack& stack) {
        const c10::impl::GenericList list(element);
        list.reserve(stack.size());
        std::ranges::for_each(stack, [&](c10::IValue& item) { list.push_back(std::move(item)); });
        stack.assign(1, list);
      };
    case prim::DictConstruct:
      return [type = node->output()->type()](Stack& stack) {
        const c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
        for (size_t i = 0; i < stack.size(); i += 2) {
          dict.insert_or_assign(stack[i], stack[i + 1]);
        }
        stack.assign(1, dict);
      };
    case prim::TupleConstruct:
      return pack_tuple(node->output()->type()->expectRef<c10::TupleType>().name() ? node->output()->type() : nullptr);
    case prim::ListUnpack:
    case prim::TupleUnpack:
      return unpack(node->outputs().size());
    default:
      return nullptr;
  }
}

/// Has TorchScript's interpreter run a graph of this one node.
Run interpreted(jit::Node* node) {
  const auto graph = std::make_shared<jit::Graph>();
  jit::Node* copy = graph->createClone(node, [&](jit::Value* input) { return graph->addInput()->copyMetadata(input); });
  for (jit::Value* output : graph->appendNode(copy)->outputs()) {
    graph->registerOutput(output);
  }
  return [code = jit::Code(graph, node->kind().toUnqualString())](Stack& stack) {
    jit::InterpreterState(code).run(stack);
  };
}

/// The stack holds the message and the Python class, which a failed `assert` puts in its message instead.
void raise_exception(const Stack& stack) {
  constexpr std::string_view kAssertion = "AssertionError: ";
  const std::string& message = stack[0].toStringRef();
  if (stack.size() > 1 && stack[1].isString()) {
    throw jit::JITException(stack[1].toStringRef() + ": " + message, stack[1].toStringRef(), message);
  }
  throw message.starts_with(kAssertion)
      ? jit::JITException(message, "builtins.AssertionError", message.substr(kAssertion.size()))
      : jit::JITException(message);
}

bool divides_integers(jit::Node* node) {
  const c10::Symbol kind = node->kind();
  return (kind == c10::aten::remainder || kind == c10::aten::floordiv || kind == c10::aten::fmod) &&
         node->inputs().size() == 2 && node->output()->type()->isSubtypeOf(*c10::NumberType::get());
}

/// TorchScript leaves some of these divisions to the processor, which would kill the process.
void check_divisor(const Stack& stack) {
  if (!stack[0].isInt() || !stack[1].isInt()) {
    return;
  }
  if (stack[1].toInt() == 0) {
    throw jit::JITException("ZeroDivisionError: integer division or modulo by zero", "builtins.ZeroDivisionError",
                            "integer division or modulo by zero");
  }
  TORCH_CHECK(stack[1].toInt() != -1 || stack[0].toInt() != std::numeric_limits<int64_t>::min(),
              "stillrun: an integer division overflows 64 bits");
}

Run registered(jit::Node* node) {
  if (node->kind() == prim::RaiseException) {
    return raise_exception;
  }
  jit::Operation operation = node->getOperation();
  if (divides_integers(node)) {
    return [operation](Stack& stack) mutable {
      check_divisor(stack);
      operation(stack);
    };
  }
  if (!node->schema().is_vararg()) {
    return [operation](Stack& stack) mutable { operation(stack); };
  }
  return [operation, count = static_cast<int64_t>(node->inputs().size())](Stack& stack) mutable {
    stack.emplace_back(count);
    operation(stack);
  };
}

/// Reads what a registered operator may do from its schema.
void describe(jit::Node* node, ops::Operator& op) {
  const jit::Operator& source = node->getOperator();
  const c10::FunctionSchema& schema = source.schema();
  const std::string_view name = node->kind().toUnqualString();
  const bool builtin = node->kind().is_aten() || node->kind().is_prim();
  const bool unknown = source.aliasAnalysisKind() == c10::AliasAnalysisKind::CONSERVATIVE;
  op.schema = &schema;
  for (size_t i = 0; i < op.access.size(); ++i) {
    const c10::AliasInfo* alias = i < schema.arguments().size() ? schema.arguments()[i].alias_info() : nullptr;
    op.access[i].written = alias ? alias->isWrite() : unknown && !builtin;
    op.access[i].aliased = alias || !builtin || !source.isC10Op();
  }
  op.pure = builtin && !unknown && !schema.is_mutable() && !node->hasSideEffects() && !node->isNondeterministic() &&
            !name.starts_with("is_autocast") && !name.starts_with("get_") && name != "is_grad_enabled" &&
            std::ranges::none_of(op.access, &ops::Operator::Access::written) &&
            !schema.argumentIndexWithName("running_mean");
}

OperatorPtr own_operator(const char* name, size_t inputs, ops::Operator::Access access, Run run) {
  ops::Operator op{.name = c10::Symbol::fromQualString(name), .run = std::move(run)};
  op.access.assign(inputs, access);
  return std::make_shared<const ops::Operator>(std::move(op));
}

}  // namespace

OperatorPtr operator_of(jit::Node* node) {
  auto op = std::make_shared<ops::Operator>();
  op->name = node->kind();
  op->origin = [range = node->sourceRange(), callers = node->callstack().value_or(jit::InlinedCallStackPtr())] {
    return find_origin(range, callers);
  };
  op->access.assign(node->inputs().size(), {.aliased = true});
  op->run = structural(node);
  if (op->run) {
    op->pure = true;
  } else if (const jit::Operator* source = node->maybeOperator();
             source && node->kind() != prim::PythonOp && node->kind() != c10::aten::warn &&
             node->kind() != c10::aten::wait && node->blocks().empty()) {
    op->run = registered(node);
    describe(node, *op);
  } else {
    op->run = interpreted(node);
    op->pure = node->kind() == prim::isinstance || node->kind() == prim::TupleSlice;
    const bool reads_only = op->pure || node->kind() == c10::aten::warn || node->kind() == c10::aten::wait;
    op->access.assign(node->inputs().size(), {.written = !reads_only, .aliased = true});
  }
  ops::attach_rule(*op);
  return op;
}

OperatorPtr pack_tuple_operator(size_t count) {
  return own_operator("prim::TupleConstruct", count, {.aliased = true}, pack_tuple(nullptr));
}

OperatorPtr unpack_tuple_operator(size_t count) {
  return own_operator("prim::TupleUnpack", 1, {.aliased = true}, unpack(count));
}

OperatorPtr copy_operator() {
  return own_operator("prim::copy", 1, {}, [](Stack& stack) { stack.back() = DeepCopy()(stack.back()); });
}

OperatorPtr completed_future_operator(const c10::TypePtr& type) {
  return own_operator("prim::fork", 1, {.aliased = true}, [type](Stack& stack) {
    const auto future = c10::make_intrusive<c10::ivalue::Future>(type);
    future->markCompleted(std::move(stack.back()));
    stack.back() = future;
  });
}

}  // namespace stillrun
