"""What a call has left otherwise than it found it, and how to go back."""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch._ops import OpOverload

ABSENT = object()

# The module whose attribute holds something, or None, and that attribute.
Holder = tuple[nn.Module | None, str]


@dataclass(frozen=True, eq=False)
class Change:
    module: nn.Module | None  # whose attribute it is, or lies within
    attribute: str
    name: str  # of the variable or the attribute that holds it most nearly
    where: Hashable  # The same in each run.
    before: list[Any]
    after: list[Any]
    put: Callable[[list[Any]], object]  # takes either

    @property
    def is_variable(self) -> bool:
        return isinstance(self.where, tuple) and self.where[1] == self.name

    @property
    def gained(self) -> list[Any]:
        return unlike(self.after, self.before)

    @property
    def lost(self) -> list[Any]:
        return unlike(self.before, self.after)


def unlike(values: list[Any], others: list[Any]) -> list[Any]:
    """Those that do not stand in the same place among the others."""
    return [x for i, x in enumerate(values) if x is not ABSENT and (i >= len(others) or x is not others[i])]


def assignments(holder: Holder, owner: Any, before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Change]:
    """One for each name that stands for another object now. `owner` is a class or a dict."""
    if before.keys() == now.keys() and all(map(operator.is_, before.values(), now.values())):
        return
    for name in {**before, **now}:
        if (old := before.get(name, ABSENT)) is not (new := now.get(name, ABSENT)):
            yield Change(*holder, name, (id(owner), name), [old], [new], partial(put_variable, owner, name))


def put_variable(owner: Any, name: str, values: list[Any]) -> None:
    (value,) = values
    if isinstance(owner, type):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif value is ABSENT:
        owner.pop(name, None)
    else:
        owner[name] = value


def items_of(container: Any) -> list[Any]:
    """Of a dict, each key and then its value."""
    return [x for item in list(container.items()) for x in item] if isinstance(container, dict) else list(container)


def put_items(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(items[::2], items[1::2], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def written_by(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator writes to."""
    names, writes = arguments_of(op)
    if not writes:
        return []
    given = dict(zip(names, args, strict=False)) | kwargs
    if "running_mean" in writes and not (given.get("training") or given.get("use_input_stats")):
        return []
    values = [given.get(name) for name in writes]
    return [x for value in values for x in (value if isinstance(value, list) else [value]) if isinstance(x, Tensor)]


@cache
def arguments_of(op: OpOverload) -> tuple[list[str], list[str]]:
    """The names of all, and of those that it may write to. A norm's schema does not tell of its statistics."""
    arguments = op._schema.arguments if isinstance(op, OpOverload) else []
    hidden = ("running_mean", "running_var")
    return [x.name for x in arguments], [x.name for x in arguments if x.is_write or x.name in hidden]
