"""Finds the most dimensions that an export can keep dynamic."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A dimension of one of the examples' tensors.
Dimension = tuple[int, int]

# Each try is an export, so a larger group of like dimensions stays together, as the keys and values of a cache do.
MOST_TRIED_SINGLY = 4


class Choice(NamedTuple):
    dynamic: frozenset[Dimension]
    # Export usually takes a dynamic size to be 2 or more. Told not to, it records what the model asks of size 1.
    admits_size_one: bool = True

    def dynamic_shapes(self, tensors: Sequence[Tensor]) -> Any:
        shapes = torch.export.ShapesCollection()
        for index, tensor in enumerate(tensors):
            shapes[tensor] = {axis: torch.export.Dim.AUTO for owner, axis in self.dynamic if owner == index}
        return shapes


def search(tensors: Sequence[Tensor], works: Callable[[Choice], bool]) -> None:
    """Tries choices, none twice. The last that works is the most general."""
    sizes = {(index, axis): size for index, tensor in enumerate(tensors) for axis, size in enumerate(tensor.shape)}
    tried: set[Choice] = set()

    def succeeds(choice: Choice) -> bool:
        is_new = choice not in tried
        tried.add(choice)
        return is_new and works(choice)

    # A dimension of size 1 may be one that the model broadcasts or squeezes.
    larger = frozenset(dimension for dimension, size in sizes.items() if size > 1)
    batches = frozenset(dimension for dimension in sizes if dimension[1] == 0)
    likely = Choice(frozenset(sizes)), Choice(larger | batches), Choice(larger), Choice(larger, False)
    best = next(filter(succeeds, (*likely, Choice(frozenset()))), None)
    if not best or not best.admits_size_one:
        return

    groups = defaultdict(list)
    for dimension in sorted(sizes.keys() - best.dynamic):
        groups[dimension[1], sizes[dimension]].append(dimension)
    pending = list(groups.values())
    while pending:
        group = pending.pop(0)
        if succeeds(wider := Choice(best.dynamic | set(group))):
            best = wider
        elif 1 < len(group) <= MOST_TRIED_SINGLY:
            pending += [[dimension] for dimension in group]
