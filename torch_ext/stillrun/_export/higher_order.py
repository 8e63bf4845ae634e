"""Writes the operators that take subgraphs: control flow, and regions with a mode."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stillrun._export.source import Source, UnsupportedError, example_of


def casts_on_cpu(device: object, _dtype: object = None, enabled: object = True, *_: object) -> bool:
    """For the arguments of `torch.autocast`."""
    return device == "cpu" and bool(enabled)


@dataclass(frozen=True)
class HigherOrder:
    source: Source
    expression: Callable[[Any], str]
    inline: Callable[[fx.Node, Sequence[str]], list[str]]  # Writes a subgraph on operands, and gives its results.

    def expressions(self, values: Sequence[Any]) -> list[str]:
        return [self.expression(value) for value in values]

    def call(self, node: fx.Node) -> list[str]:
        target: Any = node.target
        args: Any = node.args
        name, count = target.name(), len(pytree.tree_leaves(example_of(node)))
        match name, args:
            case "cond", (condition, if_true, if_false, operands):
                return self.branch(count, condition, if_true, if_false, self.expressions(operands))
            case "while_loop", (condition, body, carried, others):
                return self.loop(condition, body, self.expressions(carried), self.expressions(others))
            case "map_impl", (body, sequences, others):
                return self.scan(count, body, [], *map(self.expressions, (sequences, others)))
            case "scan", (body, carried, sequences, others):
                return self.scan(count, body, *map(self.expressions, (carried, sequences, others)))
            case "associative_scan", (body, sequences, others):
                return self.accumulate(body, self.expressions(sequences), self.expressions(others))
            case "flex_attention", _:
                return self.flex_attention(*args)
            case ("wrap_with_set_grad_enabled", (_, body, *operands)) | ("invoke_subgraph", (body, _, *operands)):
                return self.inline(body, self.expressions(operands))
            case "wrap_with_autocast", (device, dtype, on, _, body, *operands) if not casts_on_cpu(device, dtype, on):
                return self.inline(body, self.expressions(operands))
        advice = ". A custom operator that writes works only before run_decompositions()" * ("functionalized" in name)
        raise UnsupportedError(
            f"stillrun: the graph uses torch.ops.higher_order.{name}, which has no translation{advice}"
        )

    def branch(self, count: int, condition: Any, if_true: fx.Node, if_false: fx.Node, operands: list[str]) -> list[str]:
        results = [self.source.new_name() for _ in range(count)]
        for header, subgraph in ((f"if {self.expression(condition)}", if_true), ("else", if_false)):
            with self.source.block(header):
                self.source.assign(results, self.inline(subgraph, operands))
        return results

    def loop(self, condition: fx.Node, body: fx.Node, initial: list[str], others: list[str]) -> list[str]:
        carried = [self.source.let(value) for value in initial]

        def holds() -> str:
            return f"True if {self.inline(condition, carried + others)[0]} else False"

        goes_on = self.source.let(holds())
        with self.source.block(f"while {goes_on}"):
            self.source.assign(carried, self.inline(body, carried + others))
            self.source.assign([goes_on], [holds()])
        return carried

    def scan(self, count: int, body: fx.Node, initial: list[str], sequences: list[str], others: list[str]) -> list[str]:
        """The body gives the carried values, and then an item of each of the other results."""
        carried = [self.source.let(value) for value in initial]
        lists = [self.source.let("[]", "List[Tensor]") for _ in range(count - len(carried))]
        trip = self.source.new_name()
        with self.source.block(f"for {trip} in range({sequences[0]}.size(0))"):
            results = self.inline(body, carried + [self.source.let(f"{x}[{trip}]") for x in sequences] + others)
            for items, item in zip(lists, results[len(carried) :], strict=True):
                self.source.write(f"{items}.append({item})")
            self.source.assign(carried, results[: len(carried)])
        return carried + [self.source.let(f"_aten.stack({items})") for items in lists]

    def accumulate(self, body: fx.Node, sequences: list[str], others: list[str]) -> list[str]:
        totals = [self.source.let(f"{x}[0]") for x in sequences]
        lists = [self.source.let(f"[{total}]") for total in totals]
        trip = self.source.new_name()
        with self.source.block(f"for {trip} in range(1, {sequences[0]}.size(0))"):
            items = [self.source.let(f"{x}[{trip}]") for x in sequences]
            self.source.assign(totals, self.inline(body, totals + items + others))
            for collected, total in zip(lists, totals, strict=True):
                self.source.write(f"{collected}.append({total})")
        return [self.source.let(f"_aten.stack({collected})") for collected in lists]

    def flex_attention(self, *args: Any) -> list[str]:
        """Its two subgraphs are pointwise, on one score and its four indices. So they work on all scores at once."""
        query, key, value, change_score, block_mask, scale, _, score_operands, mask_operands = args
        let, text = self.source.let, self.source.literal
        dtype = example_of(query).dtype
        wide = text(torch.promote_types(dtype, torch.float32))
        q, k, v = (let(f"_aten.to({x}, {wide})") for x in self.expressions([query, key, value]))
        k, v = (let(f"_aten.repeat_interleave({x}, {q}.size(1) // {x}.size(1), 1)") for x in (k, v))
        scores = let(f"({q} @ {k}.transpose(2, 3)) * {self.expression(scale)}")
        indices = [
            let(f"_aten.arange({scores}.size({axis})).view({[-1 if other == axis else 1 for other in range(4)]})")
            for axis in range(4)
        ]
        (changed,) = self.inline(change_score, [scores, *indices, *self.expressions(score_operands)])
        (is_seen,) = self.inline(block_mask[-1], [*indices, *self.expressions(mask_operands)])
        scores = let(f"_aten.where({is_seen}, _aten.to({changed}, {wide}).expand_as({scores}), {text(-torch.inf)})")
        mixed = let(f"_aten.to(_aten._safe_softmax({scores}, 3) @ {v}, {text(dtype)})")
        # The other two results are logarithms to base 2.
        others = (f"_aten.logsumexp({scores}, [3])", f"_aten.amax({scores}, [3])")
        return [mixed, *(f"({other} / {text(math.log(2))})" for other in others)]
