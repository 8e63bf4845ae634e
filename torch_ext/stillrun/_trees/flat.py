"""Takes arguments and results apart into their *leaves*, which a graph takes and gives, and their *form*: all the rest.

Unlike a pytree's spec, a form knows which parts are one object, and can carry edits back into the caller's containers.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from stillrun._compat.cache_formats import COUNTERS
from stillrun._support.errors import NeedsEagerError

CONSTANTS = (type(None), Integral, str, bytes, range, type, type(...), torch.dtype, torch.device, Enum)
COMMONEST = {type(None), bool, str}
SYMBOLIC = (torch.SymInt, torch.SymFloat)
SEQUENCES = (list, deque)
MAPPINGS = (dict, OrderedDict, defaultdict)


class Slot(NamedTuple):
    """Stands for a leaf: a tensor, or with no rank a number."""

    dtype: torch.dtype | type
    rank: int | None = None


class Constant(NamedTuple):
    kind: type  # since 1 == 1.0 == True
    value: Any  # A float is in hexadecimal, since 0.0 == -0.0, and NaN equals nothing.


class Same(NamedTuple):
    """Stands for a tensor or a container that was met before."""

    place: int


class Nest(NamedTuple):
    kind: type
    keys: Any
    children: tuple["Form", ...]


Form = Slot | Constant | Same | Nest

# A container, by its place among those that were met, and what it holds now.
Edit = tuple[int, Nest]


@dataclass(frozen=True)
class Context:
    """That of a registered pytree, which need not be hashable."""

    value: Any = field(hash=False)


class Flat:
    """Takes values apart. `objects` has each tensor and each container that is not a tuple, once."""

    def __init__(self, known: Sequence[Any] = ()) -> None:
        self.leaves: list[Any] = []
        self.objects = list(known)
        self.places = {id(value): place for place, value in enumerate(known)}

    def add(self, value: Any, counts: bool = False) -> Form:
        """With `counts`, each int and float is a leaf."""
        kind = type(value)
        if kind in COMMONEST:
            return Constant(kind, value)
        if (counts and kind in (int, float)) or issubclass(kind, SYMBOLIC):
            self.leaves.append(value)
            return Slot(int if isinstance(value, int) else float)
        if kind is not Tensor:
            if isinstance(value, float):
                return Constant(kind, value.hex())
            if isinstance(value, CONSTANTS):
                return Constant(kind, value)
            if isinstance(value, tuple):
                return Nest(kind, None, tuple([self.add(item, counts) for item in value]))
        if (place := self.places.setdefault(id(value), len(self.objects))) < len(self.objects):
            return Same(place)
        self.objects.append(value)
        if not isinstance(value, Tensor):
            return self.nest(value, counts)
        if kind not in (Tensor, nn.Parameter) or not value.is_cpu or value.layout != torch.strided or value.is_nested:
            raise NeedsEagerError("it takes, keeps or gives what is no dense tensor on the CPU")
        if value.__dict__ and (tags := [name for name in vars(value) if name[0] != "_" and name != "persistent"]):
            raise NeedsEagerError(f"it takes, keeps or gives a tensor with the attribute '{tags[0]}'")
        self.leaves.append(value)
        return Slot(value.dtype, value.dim())

    def nest(self, container: Any, counts: bool = False) -> Nest:
        keys, items = split(container)
        kind: Any = type(container)
        if is_plain_class(kind):
            children = [self.add(item, counts or name in COUNTERS) for name, item in zip(keys, items, strict=True)]
        else:
            children = [self.add(item, counts) for item in items]
            if kind in MAPPINGS and not all(type(key) is str for key in keys):
                keys = plain(keys)
        return Nest(kind, keys, tuple(children))


class Assembler:
    """Puts values together again, from the leaves in their order."""

    def __init__(self, leaves: Iterable[Any], known: Sequence[Any] = ()) -> None:
        self.leaves, self.objects = iter(leaves), list(known)

    def build(self, form: Form) -> Any:
        if type(form) is Slot:
            leaf = next(self.leaves)
            if form.rank is not None:
                self.objects.append(leaf)
            return leaf
        if type(form) is Constant:
            return form.kind(float.fromhex(form.value)) if issubclass(form.kind, float) else form.value
        if type(form) is Same:
            return self.objects[form.place]
        assert isinstance(form, Nest)
        kind: Any = form.kind
        if issubclass(kind, tuple):
            items = [self.build(child) for child in form.children]
            return kind._make(items) if hasattr(kind, "_make") else kind(items)
        place = len(self.objects)
        if isinstance(form.keys, Context):
            self.objects.append(None)
            items = [self.build(child) for child in form.children]
            self.objects[place] = pytree.SUPPORTED_NODES[kind].unflatten_fn(items, form.keys.value)
        else:
            self.objects.append(deque(maxlen=form.keys) if kind is deque else kind.__new__(kind))
            self.fill((place, form))
        return self.objects[place]

    def fill(self, edit: Edit) -> None:
        place, (kind, keys, children) = edit
        container, items = self.objects[place], [self.build(child) for child in children]
        if kind is defaultdict:
            container.default_factory, *keys = keys
        contents = container if kind in SEQUENCES or kind in MAPPINGS else vars(container)
        contents.clear()
        contents.extend(items) if kind in SEQUENCES else contents.update(zip(keys, items, strict=True))


def plain(key: Any) -> Any:
    """A size that a recording has shown becomes an int, and the graph depends on it."""
    if isinstance(key, tuple):
        return getattr(type(key), "_make", type(key))([plain(part) for part in key])
    if isinstance(key, SYMBOLIC):
        return int(key) if isinstance(key, int) else float(key)
    return key


def split(container: Any) -> tuple[Any, Iterable[Any]]:
    """Gives its keys, or whatever else describes it, and its items."""
    kind: Any = type(container)
    if kind in MAPPINGS:
        keys = (container.default_factory, *container) if kind is defaultdict else tuple(container)
        return keys, container.values()
    if kind in SEQUENCES:
        return getattr(container, "maxlen", None), container
    if is_plain_class(kind):
        return tuple(vars(container)), vars(container).values()
    if kind in pytree.SUPPORTED_NODES:
        items, context = pytree.SUPPORTED_NODES[kind].flatten_fn(container)
        return Context(context), items
    raise NeedsEagerError(f"it takes, keeps or gives a {kind.__name__}, which a graph cannot")


@cache
def is_plain_class(kind: Any) -> bool:
    """Whether an instance is no more than its attributes, as a dataclass or a cache of transformers is."""
    bases = [vars(base) for base in kind.__mro__[:-1]]
    is_special = any(base.get("__slots__") or "__call__" in base or "__del__" in base for base in bases)
    return kind is SimpleNamespace or (kind.__new__ is object.__new__ and bool(kind.__dictoffset__) and not is_special)


class Edits:
    """Finds what a call has done to the containers that it was given."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self.objects = objects
        self.before = {place: contents_of(x) for place, x in enumerate(objects) if not isinstance(x, Tensor)}

    def add_to(self, flat: Flat) -> tuple[Edit, ...]:
        """`flat` knows the same objects."""
        edited = []
        for place, (keys, items) in self.before.items():
            keys_now, items_now = contents_of(self.objects[place])
            if keys_now != keys or list(map(id, items_now)) != list(map(id, items)):
                if isinstance(keys, Context):
                    raise NeedsEagerError(f"it edits a {type(self.objects[place]).__name__} among its arguments")
                edited.append(place)
        return tuple((place, flat.nest(self.objects[place])) for place in edited)


def contents_of(container: Any) -> tuple[Any, list[Any]]:
    keys, items = split(container)
    return keys, list(items)


def leaves_of(value: Any) -> Iterator[Any]:
    """All that it holds, constants too, as often as each occurs."""
    if isinstance(value, (Tensor, float, *CONSTANTS)):
        yield value
    else:
        for item in value if isinstance(value, tuple) else split(value)[1]:
            yield from leaves_of(item)


def classes_in(form: Form) -> Iterator[type]:
    if isinstance(form, Nest):
        yield form.kind
        for child in form.children:
            yield from classes_in(child)
    elif isinstance(form, Constant):
        yield form.value if isinstance(form.value, type) else form.kind


def describe(form: Form) -> str:
    match form:
        case Slot(dtype, rank) if rank is not None:
            return f"{str(dtype).removeprefix('torch.')}[{', '.join('_' * rank)}]"
        case Constant():
            return repr(Assembler(()).build(form))
        case Nest(kind, keys, children) if kind in (tuple, list, dict):
            names = [f"{key!r}: " for key in keys] if kind is dict else [""] * len(children)
            items = ", ".join(name + describe(child) for name, child in zip(names, children, strict=True))
            return {tuple: "({})", list: "[{}]", dict: "{{{}}}"}[kind].format(items)
        case Nest(kind):
            return kind.__name__
    return "the same" if isinstance(form, Same) else "a number"
