"""Reads from a decoder's graph whether it is right with a cache of fixed capacity, and on a prompt in chunks.

The capacity and the number of tokens are chosen to be like no other size, so their uses can be found by value.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from stillrun._fx.builder import example_of
from stillrun._fx.graph import named_arguments
from stillrun._fx.operators import aten
from stillrun._fx.spellings import guard
from stillrun._support.errors import NeedsEagerError

SIZES = (aten.sym_size.int, aten.sym_numel.default)
STATIC = (*SIZES, aten.dim.default)

# Their `dim` only says how the elements are arranged, or they take no more than a dtype from a tensor.
HARMLESS = (
    *(aten.unsqueeze, aten.squeeze, aten.flatten, aten.unflatten, aten.permute, aten.stack),
    *(aten.new_ones, aten.new_zeros, aten.new_full, aten.new_empty, aten.type_as, aten.to),
)


def is_tensor(node: Any) -> bool:
    return isinstance(example_of(node), Tensor | list)


def numbers_from(graph: fx.Graph, is_source: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The numbers that are computed from some sources."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if not is_tensor(node) and (is_source(node) or not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def sizes_like(graph: fx.Graph, is_like: Callable[[int], bool]) -> set[fx.Node]:
    return numbers_from(graph, lambda node: node.target in SIZES and is_like(example_of(node)))


def is_only_a_size(graph: fx.Graph, numbers: set[fx.Node]) -> bool:
    """Whether operators take those numbers only in a shape, as the end of a range or a slice, or as a window."""
    return not any(
        isinstance(value, fx.Node)
        and value in numbers
        and name != ("size" if node.target is aten.unfold.default else "end")
        for node in graph.nodes
        if is_tensor(node) and not numbers.isdisjoint(node.all_input_nodes)
        for name, value in named_arguments(node).items()
    )


def check_capacity(graph: fx.Graph, capacity: int) -> None:
    """The capacity may size a tensor, but a model that finds a place by it takes it for the length."""
    if not is_only_a_size(graph, sizes_like(graph, lambda size: size == capacity)):
        raise NeedsEagerError("it finds positions by the length of its keys")


def reaches_floats(graph: fx.Graph, sources: Iterable[fx.Node]) -> bool:
    """Whether those integers decide more than masks and the places that are written to."""
    integers = set(sources)
    for node in graph.nodes:
        if node.target in (*STATIC, aten.index_put_.default) or integers.isdisjoint(node.all_input_nodes):
            continue
        for value in pytree.tree_leaves(example_of(node)):
            if isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point()):
                return True
            if getattr(value, "dtype", None) is not torch.bool:
                integers.add(node)
    return False


def check_token_wise(graph: fx.Graph, tokens: int) -> None:
    """Raises unless tokens meet only through the cache, and nothing depends on how many a call has.

    A comparison on a short prompt would miss what starts only at some length or with some token.
    """
    counts = sizes_like(graph, lambda size: size % tokens == 0)
    if not (is_only_a_size(graph, counts) and all(guards_hold_for_all(graph, counts))):
        raise NeedsEagerError("it depends on the length of the prompt")
    axes: dict[fx.Node, int] = {}
    for node in graph.nodes:
        if not is_tensor(node):
            continue
        sources = [source for source in node.all_input_nodes if source in axes]
        own = token_axes(example_of(node), tokens)
        if len(own) > 1 or (sources and mixes_tokens(node, axes[sources[0]], example_of(sources[0]), bool(own))):
            raise NeedsEagerError(f"it mixes tokens in {node.target}")
        if own:
            axes[node] = own[0]
    for result in graph.output_node().all_input_nodes:
        shape = list(getattr(example_of(result), "shape", ()))
        if len(shape) < 2 or shape[1] not in (1, tokens):
            raise NeedsEagerError("it gives a result that is not by token")


def token_axes(example: Any, tokens: int) -> list[int]:
    first = example[0] if isinstance(example, list) and example else example
    return [axis for axis, size in enumerate(getattr(first, "shape", ())) if size and size % tokens == 0]


def mixes_tokens(node: fx.Node, axis: int, source: Any, keeps_axis: bool) -> bool:
    given = named_arguments(node)
    if node.target is operator.getitem or getattr(node.target, "overloadpacket", None) in HARMLESS:
        return False
    dims = given.get("dim", given.get("dims", []))
    is_along = any(
        dim % source.dim() == axis for dim in (dims if isinstance(dims, list) else [dims]) if dim is not None
    )
    if node.target is aten.slice.Tensor and is_along:  # All of them, or the last.
        return given.get("start") not in (None, 0, -1) or isinstance(given.get("end"), int)
    return node.target is not aten.index_copy_.default and (is_along or not keeps_axis)


def guards_hold_for_all(graph: fx.Graph, counts: set[fx.Node]) -> Iterator[bool]:
    """For each guard, whether it is the same for a whole prompt as for any of its chunks."""
    data = numbers_from(graph, lambda node: isinstance(node.target, OpOverload) and node.target not in STATIC)
    for node in graph.find_nodes(op="call_function", target=guard):
        test: Any = node.args[0]
        test = test.args[0] if test.target is operator.not_ else test
        are_sizes = [isinstance(x, fx.Node) and x.target in SIZES and x in counts for x in test.args]
        is_trivial = all(is_size or x in (0, 1) for is_size, x in zip(are_sizes, test.args, strict=True))
        yield test not in data and (is_trivial or test not in counts)
