#include "runtime/graph/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/jit_exception.h>

#include "runtime/graph/deep_copy.h"
#include "runtime/graph/graph.h"
#include "runtime/graph/origin.h"
#include "runtime/private_generator.h"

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

bool is_builtin(const jit::Node* node) {
  return node->kind().is_aten() || node->kind().is_prim();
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

/// A variadic operator with a fixed implementation pops a count of its inputs, and one that was made for its node does
/// not. Some leave their inputs below their results.
Run variadic(jit::Node* node) {
  return [operation = node->getOperation(), takes_count = node->getOperator().hasOperation(),
          results = std::ssize(node->outputs())](Stack& stack) mutable {
    if (takes_count) {
      stack.emplace_back(std::ssize(stack));
    }
    operation(stack);
    TORCH_INTERNAL_ASSERT(std::ssize(stack) >= results);
    stack.erase(stack.begin(), stack.end() - results);
  };
}

/// Why the node can never run in a compiled model, or null.
const char* refusal_of(const jit::Node* node) {
  const std::string_view name = node->kind().toQualString();
  if (name == "aten::grad" || name == "aten::backward" || name == "aten::get_gradients") {
    return "needs autograd, but a compiled model computes no gradients. Compile only the part that needs none";
  }
  return name == "prim::IgnoredPythonOp" ? "stands for a Python function that was left out of the script" : nullptr;
}

Run registered(jit::Node* node) {
  if (node->kind() == prim::RaiseException) {
    return raise_exception;
  }
  if (node->getOperator().isC10Op() && !is_builtin(node)) {
    return by_name(node->schema());
  }
  if (node->schema().is_vararg()) {
    return variadic(node);
  }
  jit::Operation operation = node->getOperation();
  if (divides_integers(node)) {
    return [operation](Stack& stack) mutable {
      check_divisor(stack);
      operation(stack);
    };
  }
  if (node->kind() == c10::aten::manual_seed && node->inputs().size() == 1) {
    return [operation](Stack& stack) mutable {
      PrivateGenerator* own = PrivateGenerator::current();
      own ? own->generator().set_current_seed(jit::pop(stack).toInt()) : operation(stack);
    };
  }
  return [operation](Stack& stack) mutable { operation(stack); };
}

/// Reads what a registered operator may do from its schema.
void describe(jit::Node* node, ops::Operator& op) {
  const jit::Operator& source = node->getOperator();
  const c10::FunctionSchema& schema = source.schema();
  const std::string_view name = node->kind().toUnqualString();
  const bool builtin = is_builtin(node);
  const bool unknown = source.aliasAnalysisKind() == c10::AliasAnalysisKind::CONSERVATIVE;
  // TorchScript's own schemas live for ever, and need no copy.
  op.schema = builtin ? std::shared_ptr<const c10::FunctionSchema>(std::shared_ptr<void>(), &schema)
                      : std::make_shared<const c10::FunctionSchema>(schema);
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

/// Eager answers a question such as `x.dim()` without the dispatcher, and modes and transforms have no answer to it.
void ask_tensor_directly(jit::Node* node, ops::Operator& op) {
  if (!op.reads_no_data || !op.schema || node->outputs().size() != 1 || holds_tensors(node->output()->type())) {
    return;
  }
  const auto handle = c10::Dispatcher::singleton().findSchema(op.schema->operator_name());
  if (handle && handle->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
    op.run = [handle = *handle](Stack& stack) {
      handle.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
    };
  }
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
  op->refusal = refusal_of(node);
  if (op->run) {
    op->pure = true;
  } else if (op->refusal) {
    op->run = [self = op.get()](Stack& /*stack*/) { TORCH_CHECK(false, "stillrun: ", self->explain_refusal()); };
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
  ask_tensor_directly(node, *op);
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
