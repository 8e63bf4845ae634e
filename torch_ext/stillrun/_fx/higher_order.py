"""Translates the operators that take subgraphs: control flow, and regions with a mode."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stillrun._fx.arithmetic import compute
from stillrun._fx.builder import Builder, UnsupportedError, Value, example_of
from stillrun._fx.operators import aten, call


def casts_on_cpu(device: object, _dtype: object = None, enabled: object = True, *_: object) -> bool:
    """For the arguments of `torch.autocast`."""
    return device == "cpu" and bool(enabled)


@dataclass(frozen=True)
class HigherOrder:
    builder: Builder
    inline: Callable[
        [fx.GraphModule, Sequence[Any]], list[Value]
    ]  # Adds a subgraph on operands, and gives its results.

    def call(self, node: fx.Node, args: Any) -> list[Value]:
        """In `args`, each node has given way to its value."""
        target: Any = node.target
        name, count = target.name(), len(pytree.tree_leaves(example_of(node)))
        match name, args:
            case "cond", (condition, if_true, if_false, operands):
                return self.builder.branch(
                    condition, *(partial(self.inline, one, operands) for one in (if_true, if_false))
                )
            case "while_loop", (condition, body, carried, others):
                return self.loop(condition, body, carried, others)
            case "map_impl", (body, sequences, others):
                return self.scan(count, body, [], sequences, others)
            case "scan", (body, carried, sequences, others):
                return self.scan(count, body, carried, sequences, others)
            case "associative_scan", (body, sequences, others):
                return self.accumulate(body, sequences, others)
            case "flex_attention", _:
                return self.flex_attention(example_of(node.args[0]).dtype, *args)
            case ("wrap_with_set_grad_enabled", (_, body, *operands)) | ("invoke_subgraph", (body, _, *operands)):
                return self.inline(body, operands)
            case "wrap_with_autocast", (device, dtype, on, _, body, *operands) if not casts_on_cpu(device, dtype, on):
                return self.inline(body, operands)
        advice = ". A custom operator that writes works only before run_decompositions()" * ("functionalized" in name)
        raise UnsupportedError(
            f"stillrun: the graph uses torch.ops.higher_order.{name}, which has no translation{advice}"
        )

    def loop(self, condition: fx.GraphModule, body: fx.GraphModule, initial: Any, others: Any) -> list[Value]:
        def holds(carried: Sequence[Any]) -> Value:
            return self.builder.convert(self.inline(condition, [*carried, *others])[0], "bool")

        def trip(_: Value, carried: list[Value]) -> list[Value]:
            following = self.inline(body, [*carried, *others])
            return [holds(following), *following]

        return self.builder.loop(2**63 - 1, holds(initial), initial, trip)

    def scan(self, count: int, body: fx.GraphModule, initial: Any, sequences: Any, others: Any) -> list[Value]:
        """The body gives the carried values, and then an item of each of the other results."""
        lists = [self.builder.list_of("Tensor", []) for _ in range(count - len(initial))]

        def trip(index: Value, carried: list[Value]) -> list[Any]:
            results = self.inline(body, [*carried, *self.items(sequences, index), *others])
            self.append(lists, results[len(carried) :])
            return [True, *results[: len(carried)]]

        return self.builder.loop(self.size(sequences[0], 0), True, initial, trip) + self.stacked(lists)

    def accumulate(self, body: fx.GraphModule, sequences: Any, others: Any) -> list[Value]:
        firsts = self.items(sequences, 0)
        lists = [self.builder.list_of("Tensor", [first]) for first in firsts]

        def trip(index: Value, totals: list[Value]) -> list[Any]:
            totals = self.inline(
                body, [*totals, *self.items(sequences, compute(self.builder, "add", index, 1)), *others]
            )
            self.append(lists, totals)
            return [True, *totals]

        self.builder.loop(compute(self.builder, "sub", self.size(sequences[0], 0), 1), True, firsts, trip)
        return self.stacked(lists)

    def size(self, tensor: Any, axis: int) -> Value:
        return self.builder.primitive("aten::size", tensor, axis)

    def items(self, sequences: Sequence[Any], index: Any) -> list[Value]:
        return [call(self.builder, aten.select.int, sequence, 0, index) for sequence in sequences]

    def append(self, lists: list[Value], items: list[Value]) -> None:
        for pair in zip(lists, items, strict=True):
            self.builder.call("aten::append", *pair)

    def stacked(self, lists: list[Value]) -> list[Value]:
        return [call(self.builder, aten.stack.default, items) for items in lists]

    def flex_attention(self, dtype: torch.dtype, *args: Any) -> list[Value]:
        """Its two subgraphs are pointwise, on one score and its four indices. So they work on all scores at once."""
        query, key, value, change_score, block_mask, scale, _, score_operands, mask_operands = args
        op = partial(call, self.builder)
        wide = torch.promote_types(dtype, torch.float32)
        q, k, v = (op(aten.to.dtype, x, wide) for x in (query, key, value))
        repeats = compute(self.builder, "floordiv", self.size(q, 1), self.size(k, 1))
        k, v = (op(aten.repeat_interleave.self_int, x, repeats, 1) for x in (k, v))
        scores = op(aten.mul.Tensor, op(aten.matmul.default, q, op(aten.transpose.int, k, 2, 3)), scale)
        indices = [
            op(
                aten.view.default,
                op(aten.arange.default, self.size(scores, axis)),
                [1] * axis + [-1] + [1] * (3 - axis),
            )
            for axis in range(4)
        ]
        (changed,) = self.inline(change_score, [scores, *indices, *score_operands])
        (is_seen,) = self.inline(block_mask[-1], [*indices, *mask_operands])
        changed = op(aten.expand_as.default, op(aten.to.dtype, changed, wide), scores)
        scores = op(aten.where.self, is_seen, changed, -math.inf)
        mixed = op(aten.to.dtype, op(aten.matmul.default, op(aten._safe_softmax.default, scores, 3), v), dtype)
        # The other two results are logarithms to base 2.
        others = (op(reduction, scores, [3]) for reduction in (aten.logsumexp.default, aten.amax.default))
        return [mixed, *(op(aten.div.Tensor, other, math.log(2)) for other in others)]
