#include "runtime/torchscript/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/jit_exception.h>

#include "runtime/program/graph.h"
#include "runtime/program/unwinding.h"
#include "runtime/support/private_generator.h"
#include "runtime/torchscript/origin.h"

namespace stillrun {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;
using ops::Stack;
using Run = std::function<void(Stack&)>;

/// What builds or takes apart a container, for which TorchScript has no operator. Nothing for any other node.
std::optional<ops::Operator> structural(jit::Node* node) {
  switch (node->kind()) {
    case prim::ListConstruct:
      return list_operator(node->output()->type()->containedType(0), node->inputs().size());
    case prim::DictConstruct:
      return dict_operator(node->output()->type(), node->inputs().size());
    case prim::TupleConstruct:
      return tuple_operator(node->output()->type(), node->inputs().size());
    case prim::ListUnpack:
    case prim::TupleUnpack:
      return unpack_operator(node->kind(), node->outputs().size());
    default:
      return std::nullopt;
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
    raise_in_python(stack[1].toStringRef(), message);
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
    raise_in_python("builtins.ZeroDivisionError", "integer division or modulo by zero");
  }
  TORCH_CHECK(stack[1].toInt() != -1 || stack[0].toInt() != std::numeric_limits<int64_t>::min(),
              "stillrun: an integer division overflows 64 bits");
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

bool has_operator(const jit::Node* node) {
  return node->maybeOperator() && node->kind() != prim::PythonOp && node->kind() != c10::aten::warn &&
         node->kind() != c10::aten::wait && node->blocks().empty();
}

void note_entered(Stack& stack) {
  Unwinding::enter([manager = jit::pop(stack)] {
    const jit::GraphOptimizerEnabledGuard unoptimised(false);
    manager.toObjectRef().type()->getMethod("__exit__")({manager, c10::IValue(), c10::IValue(), c10::IValue()});
  });
}

void note_leaving(Stack& stack) {
  stack.pop_back();
  Unwinding::leave();
}

ops::Operator find_operator(jit::Node* node) {
  if (node->kind() == entered_mark() || node->kind() == leaving_mark()) {
    return {.name = node->kind(),
            .run = node->kind() == entered_mark() ? note_entered : note_leaving,
            .access = {{.written = true, .aliased = true}}};
  }
  if (std::optional<ops::Operator> op = structural(node)) {
    return std::move(*op);
  }
  const size_t inputs = node->inputs().size();
  ops::Operator op{.name = node->kind(), .refusal = refusal_of(node)};
  if (op.refusal) {
    op.access.assign(inputs, {.aliased = true});
  } else if (!has_operator(node)) {
    op.run = interpreted(node);
    op.pure = node->kind() == prim::isinstance || node->kind() == prim::TupleSlice;
    const bool reads_only = op.pure || node->kind() == c10::aten::warn || node->kind() == c10::aten::wait;
    op.access.assign(inputs, {.written = !reads_only, .aliased = true});
  } else if (node->getOperator().isC10Op() && !node->schema().is_vararg()) {
    return dispatched_operator(c10::Dispatcher::singleton().findSchema(node->schema().operator_name()).value());
  } else {
    op.run = registered(node);
    describe_by_schema(op, node->schema(), inputs);
    op.pure = op.pure && !node->hasSideEffects() && !node->isNondeterministic();
  }
  ops::attach_rule(op);
  return op;
}

}  // namespace

ops::Operator operator_of(jit::Node* node) {
  ops::Operator op = find_operator(node);
  op.origin = [range = node->sourceRange(), callers = node->callstack().value_or(jit::InlinedCallStackPtr())] {
    return find_origin(range, callers);
  };
  if (op.refusal) {
    op.run = [why = op.explain_refusal()](Stack& /*stack*/) { TORCH_CHECK(false, "stillrun: ", why); };
  }
  ask_tensor_directly(node, op);
  return op;
}

ops::Operator completed_future_operator(const c10::TypePtr& type) {
  const auto complete = [type](Stack& stack) {
    const auto future = c10::make_intrusive<c10::ivalue::Future>(type);
    future->markCompleted(std::move(stack.back()));
    stack.back() = future;
  };
  return {.name = prim::fork, .run = complete, .access = {{.aliased = true}}};
}

void raise_in_python(const std::string& python_class, const std::string& message) {
  throw jit::JITException(python_class + ": " + message, python_class, message);
}

}  // namespace stillrun
