"""Takes a call apart into its tensors and its *kind*: all the rest, which a graph is captured for."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from stillrun._support.call import Call

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, Enum)

WRONG_LENGTH = "it gives another answer with a cache of fixed capacity"

# The module's path, and the text of a kind of call.
Name = tuple[str, str]


class NeedsEagerError(Exception):
    """The call cannot run on a graph. With `failed`, the capture of that kind has failed, and would again."""

    def __init__(self, reason: str, failed: Name | None = None) -> None:
        super().__init__(reason)
        self.reason, self.failed = reason, failed


class Slot(NamedTuple):
    """Stands for a tensor."""

    dtype: torch.dtype
    rank: int


class Constant(NamedTuple):
    kind: type  # since 1 == 1.0 == True
    value: Any


class Nest(NamedTuple):
    spec: pytree.TreeSpec
    leaves: tuple[Slot | Constant, ...]


Part = Slot | Constant | Nest

# Each argument with its place, or with its keyword.
Kind = tuple[tuple[int | str, Part], ...]


def take_apart(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Kind, list[Tensor]]:
    tensors: list[Tensor] = []

    def leaf(value: Any) -> Slot | Constant:
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, nn.Parameter) or not value.is_cpu or value.layout != torch.strided:
                raise NeedsEagerError("an input is no dense tensor on the CPU")
            tensors.append(value)
            return Slot(value.dtype, value.dim())
        if not isinstance(value, CONSTANTS):
            raise NeedsEagerError(f"an input is a {type(value).__name__}, which a graph cannot take")
        return Constant(type(value), value)

    def part(value: Any) -> Part:
        if isinstance(value, (Tensor, *CONSTANTS)):
            return leaf(value)
        leaves, spec = pytree.tree_flatten(value)
        return Nest(spec, tuple(map(leaf, leaves)))

    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return tuple([(place, part(value)) for place, value in arguments]), tensors


def put_together(kind: Kind, tensors: Iterator[Tensor]) -> Call:
    def build(part: Part) -> Any:
        if isinstance(part, Nest):
            return part.spec.unflatten(map(build, part.leaves))
        return next(tensors) if isinstance(part, Slot) else part.value

    values = {place: build(part) for place, part in kind}
    return Call(
        tuple(value for place, value in values.items() if isinstance(place, int)),
        {place: value for place, value in values.items() if isinstance(place, str)},
    )


def describe(kind: Kind) -> str:
    """It tells kinds apart, and is the same in every process."""

    def text(part: Part) -> Any:
        if isinstance(part, Nest):
            leaves = ", ".join(map(text, part.leaves))
            return f"{' '.join(str(part.spec).split())} of ({leaves})"
        if isinstance(part, Slot):
            return f"{str(part.dtype).removeprefix('torch.')}[{', '.join('_' * part.rank)}]"
        return repr(part.value)

    return ", ".join(f"{place}={text(part)}" if isinstance(place, str) else text(part) for place, part in kind)


class ExportWrapper(nn.Module):
    """What is exported: a copy of the model, called on the tensors of one kind of call."""

    def __init__(self, root: nn.Module, path: str, kind: Kind) -> None:
        super().__init__()
        self.root, self.path, self.kind = root, path, kind
        self.training = False

    def vet(self, program: torch.export.ExportedProgram) -> None:
        """Raises if the export could be wrong in a way that one call does not show."""

    def forward(self, tensors: tuple[Tensor, ...]) -> Any:
        args, kwargs = put_together(self.kind, iter(tensors))
        before, nesting = pytree.tree_flatten((args, kwargs))
        result = self.root.get_submodule(self.path).forward(*args, **kwargs)
        after, nesting_after = pytree.tree_flatten((args, kwargs))
        if nesting != nesting_after or list(map(id, before)) != list(map(id, after)):
            raise NeedsEagerError("it edits a list or a dict among its arguments")
        own = {id(tensor) for tensor in (*self.parameters(), *self.buffers())}

        def is_own(x: Any) -> bool:
            return isinstance(x, Tensor) and (id(x) in own or id(x._base) in own)

        # Whoever wrote to such a result would change the graph, and not the module.
        return pytree.tree_map_only(is_own, torch.clone, result) if pytree.tree_any(is_own, result) else result
