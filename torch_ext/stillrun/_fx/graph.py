"""Adds an FX graph of ATen's operators to a program."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

from stillrun._compat.stand_ins import STOOD_FOR
from stillrun._fx.arithmetic import compute
from stillrun._fx.builder import Builder, UnsupportedError, Value, example_of, type_of
from stillrun._fx.grouped_queries import unrepeated
from stillrun._fx.higher_order import HigherOrder, casts_on_cpu
from stillrun._fx.operators import aten, call, call_by_name
from stillrun._fx.spellings import IGNORED, OUTER, PRIMITIVES, SQUEEZES, guard
from stillrun._support.errors import DataGuardError

OTHER_PATH = "stillrun: the graph was recorded on inputs for which the model takes another path"

WITH_EFFECTS = torch.ops.higher_order.with_effects


def translate(
    builder: Builder, module: fx.GraphModule, inputs: Sequence[Any], checks_ranks: bool = False
) -> list[Value]:
    """Takes a value for each placeholder, and gives one for each result."""
    return Translator(builder, module, checks_ranks).run(inputs)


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
    def __init__(self, builder: Builder, module: fx.GraphModule, checks_ranks: bool) -> None:
        self.builder, self.module, self.checks_ranks = builder, module, checks_ranks
        self.only_reads = not any(may_write(node.target) for node in module.graph.nodes)
        self.values: dict[fx.Node, Any] = {}  # what the builder takes for a value, a list of those, or a subgraph

    def run(self, inputs: Sequence[Any]) -> list[Value]:
        self.values |= zip(self.module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        for node in self.module.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = operator.attrgetter(node.target)(self.module)
            elif node.op not in ("placeholder", "output"):
                self.builder.origin = origin_of(node)
                self.values[node] = self.call(node)
                if self.checks_ranks and node.target in SQUEEZES:
                    self.check_rank(node)
        self.builder.origin = ""
        return self.values_of(results_of(self.module))

    def check_rank(self, node: fx.Node) -> None:
        fault = compute(
            self.builder, "ne", self.builder.primitive("aten::dim", self.values[node]), example_of(node).dim()
        )
        self.builder.raise_if(
            fault,
            "stillrun: squeeze met a size of 1 that the export did not foresee. Name the dimension",
            DataGuardError,
        )

    def move_with_views(self, places: Mapping[fx.Node, Value]) -> None:
        """From now on those nodes stand for these values, and so do the results that view them."""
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

    def resolve(self, arguments: Any) -> Any:
        return fx.node.map_arg(arguments, self.values.__getitem__)

    def values_of(self, arguments: Sequence[Any]) -> list[Value]:
        return [self.builder.value(self.resolve(argument)) for argument in arguments]

    def call(self, node: fx.Node) -> Any:
        target: Any = node.target
        args = self.resolve(node.args)
        if target in IGNORED or (target is torch.amp.autocast_mode._enter_autocast and not casts_on_cpu(*args)):
            return None
        if target is operator.getitem:
            return args[0][args[1]] if isinstance(args[0], list) else self.builder.primitive("aten::__getitem__", *args)
        if target is guard:
            self.builder.raise_if(compute(self.builder, "not", args[0]), OTHER_PATH, args[1])
            return None
        if target is len:
            return self.builder.primitive("aten::len", args[0])
        if target in (aten._assert_scalar.default, aten._assert_async.msg):
            self.builder.raise_if(compute(self.builder, "not", args[0]), args[1], RuntimeError)
            return None
        if isinstance(target, OpOverload):
            results = self.call_operator(node, target)
            return results if len(target._schema.returns) > 1 else next(iter(results), None)
        if target is WITH_EFFECTS:  # Nodes keep their order, so its token is needless.
            return [None, *results] if (results := self.call_operator(node, args[1])) else [None, None]
        if isinstance(target, HigherOrderOperator):
            return HigherOrder(self.builder, self.inline).call(node, args)
        if is_functorch(target):
            raise UnsupportedError("stillrun: a graph uses a transform of torch.func")
        if target is torch.sym_sum:
            return compute(self.builder, "add", *args[0])
        is_integer_power = target is operator.pow and type_of(example_of(node)) == "int"
        function = "integer_pow" if is_integer_power else getattr(target, "__name__", str(target))
        return compute(self.builder, function, *args)

    def call_operator(self, node: fx.Node, op: OpOverload) -> list[Value]:
        given, example = self.resolve(named_arguments(node)), example_of(node)
        if op in PRIMITIVES:
            return self.builder.call(PRIMITIVES[op], *(given[argument.name] for argument in op._schema.arguments))
        if op is aten.detach_.default:
            return [given["self"]]
        if is_grouped_product(node):
            op, given = (
                aten._grouped_mm.default,
                {"self": given["input"], "mat2": given["weight"], "offs": given["offs"]},
            )
        elif op is aten.scaled_dot_product_attention.default:
            given = self.with_shared_heads(node, given)
        elif op is aten.view.default and self.only_reads and not was_called_view(node):
            # Decomposing turns the model's `reshape` into this wherever the example's strides allow.
            op, given = aten.reshape.default, {"self": given["self"], "shape": given["size"]}
        elif op in OUTER and (len(op._schema.returns) == 1 or all(user.args[1:] == (0,) for user in node.users)):
            op, given = OUTER[op][0], given | OUTER[op][1]
        dtype = example.dtype if isinstance(example, torch.Tensor) and node.target is not WITH_EFFECTS else None
        results = call_by_name(self.builder, STOOD_FOR.get(op, op), given, dtype)
        is_untyped = len(results) == 1 and results[0].type == "number" and node.target is not WITH_EFFECTS
        return [self.builder.convert(results[0], type_of(example))] if is_untyped else results

    def with_shared_heads(self, node: fx.Node, given: dict[str, Any]) -> dict[str, Any]:
        """The copies would cost as much as the attention itself, and for a cache they are of its whole capacity."""
        arguments = named_arguments(node)
        sources = {name: unrepeated(arguments[name], node) for name in ("key", "value")}
        heads = [example_of(x).shape[1:2] for x in (arguments["query"], arguments["key"], *sources.values()) if x]
        if len(heads) < 4 or example_of(arguments["query"]).dim() != 4 or str(heads[::2]) != str(heads[1::2]):
            return given
        shared = {name: call(self.builder, aten.select.int, self.resolve(x), 2, 0) for name, x in sources.items()}
        return given | shared | {"enable_gqa": True}

    def inline(self, subgraph: fx.GraphModule, operands: Sequence[Any]) -> list[Value]:
        return translate(self.builder, subgraph, operands, self.checks_ranks)


def is_grouped_product(node: fx.Node) -> bool:
    """While exported, transformers' experts call an operator written in Python. Eager calls ATen's, if it can."""
    if str(node.target) != "transformers.grouped_mm_fallback.default":
        return False
    _, weight, ends = map(example_of, named_arguments(node).values())
    return ends.dtype == torch.int32 and all(size * weight.itemsize % 16 == 0 for size in weight.shape[1:])


def was_called_view(node: fx.Node) -> bool:
    return bool(re.search(r"\bview", node.meta.get("torch_fn", ["view"])[-1]))


def is_functorch(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).startswith(("torch._functorch", "torch._C._functorch"))


def may_write(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) or (isinstance(target, OpOverload) and target._schema.is_mutable)
