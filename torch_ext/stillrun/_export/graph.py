"""Writes an FX graph of ATen's operators as TorchScript."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

from stillrun._export.higher_order import HigherOrder, casts_on_cpu
from stillrun._export.operators import FIRST_RESULT, IGNORED, SQUEEZES, TWINS, arithmetic, aten
from stillrun._export.source import Source, UnsupportedError, example_of, type_of

WITH_EFFECTS = torch.ops.higher_order.with_effects
CASTS = {"int": "_aten.Int", "float": "_aten.Float", "bool": "_aten.Bool"}


def translate(source: Source, module: fx.GraphModule, inputs: Sequence[str], checks_ranks: bool = False) -> list[str]:
    """Takes an expression for each placeholder, and gives one for each result."""
    return Translator(source, module, checks_ranks).run(inputs)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Those that the call of an operator gives, by their names in its schema."""
    op, args = (node.args[1], node.args[2:]) if node.target is WITH_EFFECTS else (node.target, node.args)
    names = [argument.name for argument in op._schema.arguments] if isinstance(op, OpOverload) else []
    return dict(zip(names, args, strict=False)) | dict(node.kwargs)


def results_of(module: fx.GraphModule) -> list[Any]:
    return pytree.tree_leaves(module.graph.output_node().args[0])


def origin_of(node: fx.Node) -> str:
    """The innermost frame that is the user's, or else the innermost of all."""
    frames = re.findall(r'File "([^\r\n]+)", line (\d+)', node.stack_trace or "")
    frames = [frame for frame in frames if not frame[0].startswith(f"{torch.__path__[0]}/")] or frames
    return ":".join(frames[-1]) if frames else ""


class Translator:
    def __init__(self, source: Source, module: fx.GraphModule, checks_ranks: bool) -> None:
        self.source, self.module, self.checks_ranks = source, module, checks_ranks
        self.only_reads = not any(may_write(node.target) for node in module.graph.nodes)
        self.values: dict[fx.Node, Any] = {}  # an expression, a list of them for several results, or a subgraph

    def run(self, inputs: Sequence[str]) -> list[str]:
        self.values |= zip(self.module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        for node in self.module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(self.module)
                self.values[node] = held if isinstance(held, fx.GraphModule) else self.source.attribute(held)
            elif node.op not in ("placeholder", "output"):
                self.source.origin = origin_of(node)
                self.values[node] = self.call(node)
                if self.checks_ranks and node.target in SQUEEZES:
                    message = "stillrun: squeeze met a size of 1 that the export did not foresee. Name the dimension"
                    fault = f"{self.values[node]}.dim() != {example_of(node).dim()}"
                    self.source.raise_if(fault, self.source.literal(message))
        self.source.origin = ""
        return self.expressions(results_of(self.module))

    def move_with_views(self, places: Mapping[fx.Node, str]) -> None:
        """From now on those nodes stand for these variables, and so do the results that view them."""
        self.values |= places
        moved = set(places)

        def follow(node: Any) -> bool:
            is_view = isinstance(node, fx.Node) and (
                node.target is operator.getitem or getattr(node.target, "is_view", False)
            )
            if is_view and node not in moved and follow(node.args[0]):
                self.values[node] = self.call(node)
                moved.add(node)
            return isinstance(node, fx.Node) and node in moved

        for result in results_of(self.module) if places else []:
            follow(result)

    def expression(self, value: Any) -> str:
        found: str = self.values[value] if isinstance(value, fx.Node) else self.source.literal(value)
        return found

    def expressions(self, values: Sequence[Any]) -> list[str]:
        return [self.expression(value) for value in values]

    def call(self, node: fx.Node) -> Any:
        target: Any = node.target
        args: Any = node.args
        if target in IGNORED or (target is torch.amp.autocast_mode._enter_autocast and not casts_on_cpu(*args)):
            return "None"
        if target is operator.getitem:
            whole = self.values[args[0]]
            return (
                whole[args[1]] if isinstance(whole, list) else self.source.let(f"{whole}[{self.expression(args[1])}]")
            )
        if target in (aten._assert_scalar.default, aten._assert_async.msg):
            self.source.raise_if(f"not {self.expression(args[0])}", self.source.literal(args[1]), RuntimeError)
            return "None"
        if isinstance(target, OpOverload):
            return self.call_operator(node, target)
        if target is WITH_EFFECTS:  # Statements keep their order, so its token is needless.
            results = self.call_operator(node, args[1])
            return ["None", *(results if isinstance(results, list) else [results])]
        if isinstance(target, HigherOrderOperator):
            return HigherOrder(self.source, self.expression, self.inline).call(node)
        if target is torch.sym_sum:
            return self.source.let(" + ".join(self.expressions(args[0])))
        if is_functorch(target):
            raise UnsupportedError("stillrun: a graph uses a transform of torch.func")
        operands = self.expressions(args)
        if target is operator.pow and type_of(example_of(node)) == "int":
            message = self.source.literal("stillrun: a power of sizes exceeds 64 bits")
            self.source.raise_if(f"_prim.abs({arithmetic('pow', operands)}) >= {2.0**63}", message, OverflowError)
            return self.source.let(arithmetic("integer_pow", operands))
        return self.source.let(arithmetic(getattr(target, "__name__", str(target)), operands))

    @staticmethod
    def typed(number: str, node: fx.Node) -> str:
        return f"{CASTS[type_of(example_of(node))]}({number})"

    def call_operator(self, node: fx.Node, op: OpOverload) -> Any:
        schema = op._schema
        given = named_arguments(node)
        arguments = {
            argument.name: self.argument(given.get(argument.name, argument.default_value), argument.type)
            for argument in schema.arguments
        }
        # Python takes a number for many a tensor. TorchScript has such overloads for the second operand of arithmetic.
        for name in [
            a.name for i, a in enumerate(schema.arguments) if str(a.type) == "Tensor" and (i == 0 or a.name == "src")
        ]:
            if is_number(example_of(given.get(name))):
                arguments[name] = f"_aten.scalar_tensor({arguments[name]}, dtype={self.dtype_of(node)})"
        if (
            op is aten.view.default
            and self.only_reads
            and not re.search(r"\bview", node.meta.get("torch_fn", ["view"])[-1])
        ):
            # Decomposing turns the model's `reshape` into this wherever the example's strides allow.
            return self.source.let("_aten.reshape({self}, {size})".format_map(arguments))

        several = len(schema.returns) > 1
        if op in FIRST_RESULT and not (several and any(user.args[1:] != (0,) for user in node.users)):
            result = self.source.let(FIRST_RESULT[op].format_map(arguments))
            return [result] if several else result

        listed = [f"{a.name}={arguments[a.name]}" if a.kwarg_only else arguments[a.name] for a in schema.arguments]
        call = f"_{schema.name.replace(TWINS, 'aten').replace('::', '.')}({', '.join(listed)})"
        if several:
            names = [self.source.new_name() for _ in schema.returns]
            self.source.write(f"{', '.join(names)} = {call}")
            return names
        if schema.returns and isinstance(schema.returns[0].type, torch._C.NumberType):
            call = self.typed(call, node)
        elif not schema.is_mutable and any(takes_bool_as_int(given.get(a.name), a.type) for a in schema.arguments):
            call = f"_aten.to({call}, {self.dtype_of(node)})" if isinstance(example_of(node), torch.Tensor) else call
        return self.source.let(call)

    def dtype_of(self, node: fx.Node) -> str:
        return self.source.literal(example_of(node).dtype)

    def argument(self, value: Any, wanted: Any) -> str:
        """TorchScript converts far less than Python's bindings do."""
        wanted = without_none(wanted)
        if value is None:
            return "None"
        if isinstance(value, list | tuple):
            items = [self.argument(item, wanted.getElementType()) for item in value]
            return self.source.let(f"[{', '.join(items)}]", wanted.annotation_str)
        if isinstance(wanted, torch._C.FloatType) and not isinstance(example_of(value), float | torch.SymFloat):
            return f"_aten.Float({self.expression(value)})"
        if isinstance(wanted, torch._C.BoolType) and type(value) is int:
            return str(bool(value))
        return f"_aten.Int({self.expression(value)})" if takes_bool_as_int(value, wanted) else self.expression(value)

    def inline(self, subgraph: fx.Node, operands: Sequence[str]) -> list[str]:
        return translate(self.source, self.values[subgraph], operands, self.checks_ranks)


def is_functorch(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).startswith(("torch._functorch", "torch._C._functorch"))


def may_write(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) or (isinstance(target, OpOverload) and target._schema.is_mutable)


def is_number(example: Any) -> bool:
    return isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def without_none(kind: Any) -> Any:
    return kind.getElementType() if isinstance(kind, torch._C.OptionalType) else kind


def takes_bool_as_int(value: Any, wanted: Any) -> bool:
    """TorchScript's numbers do not include bool. An integer in its place may change the dtype of the result."""
    is_bool = isinstance(example_of(value), bool | torch.SymBool)
    return is_bool and isinstance(without_none(wanted), torch._C.NumberType | torch._C.TensorType | torch._C.IntType)
