"""Attention that shares each head of keys among several of queries, spelled with a copy of the keys for each."""

from typing import Any

from torch import fx

from stillrun._fx.builder import example_of
from stillrun._fx.operators import RESHAPES, aten


def unrepeated(node: Any, reader: fx.Node) -> fx.Node | None:
    """The `x[:, :, None]` of `x[:, :, None].expand(...).flatten(1, 2)`, if `reader` can read that in its place."""
    if getattr(node, "target", None) not in RESHAPES:
        return None
    wide = node.args[0].args[0] if node.args[0].target is aten.clone.default else node.args[0]
    if wide.target is not aten.expand.default:
        return None
    narrow: fx.Node = wide.args[0]
    before, during, after = ([str(size) for size in example_of(x).shape] for x in (narrow, wide, node))
    is_repeat = len(before) == len(during) == 5 and before == [*during[:2], "1", *during[3:]]
    if not is_repeat or [after[0], *after[2:]] != [during[0], *during[3:]]:
        return None
    between = wide
    while (between := between.next) is not reader:
        if getattr(getattr(between.target, "_schema", None), "is_mutable", False):
            return None
    return narrow
