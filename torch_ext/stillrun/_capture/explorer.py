"""Walks all that a model's code can reach from a value, and describes it in facts that compare by value."""

import array
import enum
import functools
import gc
import logging
import random
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Set
from contextvars import ContextVar
from queue import SimpleQueue
from threading import Event, local
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, nn

from stillrun._capture.code import is_users, is_users_module, package_of
from stillrun._compat.threads import unpatched

Fact = Any  # Nested tuples, which compare by value.

PLAIN = {type(None), bool, int, complex, str, bytes, range, torch.dtype, torch.device}
FUNCTIONS = (FunctionType, MethodType, functools.partial)

# No answer depends on what is inside these.
OPAQUE = (enum.Enum, logging.Logger, random.Random)

# What is inside these cannot be seen, or differs from thread to thread.
HIDDEN = (
    Iterator,
    ContextVar,
    local,
    SimpleQueue,
    array.array,
    memoryview,
    torch.jit.ScriptModule,
    *weakref.ProxyTypes,
)

VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))


class Identity:
    """A fact that is equal only for the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Explorer:
    """Its subclasses are told of each thing that could change."""

    names: Set[str]  # The attributes that code uses. Of a class or a Python module, only these count.
    own_names: Set[str]  # Those that the user's code uses.

    def __init__(self) -> None:
        self.seen: dict[int, tuple[object, Fact]] = {}

    def on_tensor(self, tensor: Tensor) -> Fact: ...
    def on_module(self, module: nn.Module) -> Fact: ...
    def on_container(self, container: Any, name: str) -> None: ...
    def on_variables(self, owner: Any, names: Collection[str] | None) -> None: ...
    def on_attribute(self, owner: object, attribute: str, name: str) -> None: ...
    def on_array(self, array: Any, name: str) -> None: ...
    def on_generator(self, generator: Any) -> None: ...
    def on_hidden(self, value: object) -> None: ...

    def is_ignored(self, name: str) -> bool:
        return False

    def visit(self, value: Any, name: str) -> Fact:
        """`name` is that of the nearest variable or attribute that holds the value."""
        kind: Any = type(value)
        if kind in PLAIN:
            return kind, value
        if issubclass(kind, float):
            return kind, value.hex()
        if issubclass(kind, tuple):
            return kind, tuple([self.visit(item, name) for item in value])
        if id(value) not in self.seen:
            self.seen[id(value)] = value, "a cycle"
            self.seen[id(value)] = value, self.describe(value, name)
        return self.seen[id(value)][1]

    def describe(self, value: Any, name: str) -> Fact:
        kind: Any = type(value)
        numpy = sys.modules.get("numpy")
        if issubclass(kind, Tensor):
            inner = value.__tensor_flatten__()[0] if hasattr(kind, "__tensor_flatten__") else None
            if inner:
                return self.on_tensor(value), kind, self.variables(value)
            tags = sorted(self.own_names & vars(value).keys())
            return self.on_tensor(value), tags and self.variables(value, tags)
        if issubclass(kind, HIDDEN):
            self.on_hidden(value)
        elif issubclass(kind, nn.Module):
            return self.on_module(value)
        elif issubclass(kind, dict | list | deque | set | frozenset | bytearray):
            return self.container(value, name)
        elif issubclass(kind, VIEWS):
            return kind, self.visit(tuple(gc.get_referents(value)), name)
        elif issubclass(kind, weakref.ref) and not isinstance(value(), Tensor):
            return kind, self.visit(value(), name)
        elif issubclass(kind, Event) and "is_set" in self.own_names:
            return self.attribute(value, "_flag", name)
        elif issubclass(kind, type | ModuleType):
            return Identity(value), self.namespace(value)
        elif numpy and issubclass(kind, numpy.ndarray | numpy.generic):
            self.on_array(value, name)
            return kind, value.dtype, value.shape, value.tobytes()
        elif package_of(kind.__module__) == "numpy" and kind.__name__ in ("RandomState", "Generator"):
            self.on_generator(value)
        elif issubclass(kind, (*FUNCTIONS, BuiltinMethodType, property, staticmethod, classmethod)):
            return self.function(value, name)
        elif isinstance(getattr(kind, "__wrapped__", None), property):  # such as an accelerated `forward`
            return self.visit(value.__wrapped__, name)
        elif not is_opaque(kind):
            return self.instance(value)
        return Identity(value)

    def container(self, value: Any, name: str) -> Fact:
        self.on_container(value, name)
        base = next((base for base in (OrderedDict, dict) if isinstance(value, base)), None)
        facts = [self.visit(item, name) for item in list(base.items(value) if base else value)]
        own = self.instance(value) if is_users_module(type(value).__module__) else None
        return type(value), frozenset(facts) if isinstance(value, Set) else tuple(facts), own

    def function(self, value: Any, name: str) -> Fact:
        if isinstance(value, functools.partial):
            return self.visit((value.func, value.args, value.keywords), name)
        if isinstance(value, property | staticmethod | classmethod):
            return self.visit(value.fget if isinstance(value, property) else value.__func__, name)
        if not isinstance(value, FunctionType):
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            return self.visit((getattr(value, "__func__", value.__qualname__), owner), name)
        function = unpatched(value)
        if not isinstance(function, FunctionType):
            return Identity(function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not is_users(function.__code__):  # It may be a decorator around a function that is.
            inner = [x for x in map(contents_of, cells.values()) if isinstance(x, FUNCTIONS)]
            return Identity(function), self.visit(tuple(inner), name)
        parts = [self.attribute(function, part, name) for part in ("__code__", "__defaults__", "__kwdefaults__")]
        return *parts, *(self.attribute(cell, "cell_contents", own) for own, cell in cells.items())

    def instance(self, value: Any) -> Fact:
        kind = type(value)
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, x in vars(base).items()
            if isinstance(x, MemberDescriptorType)
        ]
        if not (kind.__dictoffset__ or slots):
            return Identity(value)
        own = self.variables(value) if kind.__dictoffset__ else None
        return self.visit(kind, ""), own, *(self.attribute(value, name, name) for name in slots)

    def attribute(self, owner: object, attribute: str, name: str) -> Fact:
        if self.is_ignored(name):
            return None
        self.on_attribute(owner, attribute, name)
        return self.visit(contents_of(owner) if isinstance(owner, CellType) else getattr(owner, attribute, None), name)

    def variables(self, owner: Any, names: Collection[str] | None = None) -> Fact:
        """Those of an object or a class, or a dict of globals. With no names, all."""
        held = owner if type(owner) is dict else vars(owner)
        kept = [name for name in (held if names is None else names) if not self.is_ignored(name)]
        self.on_variables(owner, None if names is None and len(kept) == len(held) else kept)
        return tuple([(name, self.visit(held[name], name)) for name in kept if name in held])

    def namespace(self, owner: type | ModuleType) -> Fact:
        if isinstance(owner, type):
            bases = [base for base in owner.__mro__ if is_users_module(base.__module__)]
            return tuple(self.variables(base, sorted(self.names_in(base) | self.own_names)) for base in bases)
        if is_users_module(owner.__name__):
            return self.variables(owner, sorted(self.names_in(owner)))
        return self.library_variables(vars(owner), sorted(self.names & vars(owner).keys()))

    def names_in(self, owner: type | ModuleType) -> set[str]:
        """Code that calls `getattr` may compute the name of any setting."""
        held, takes_any = vars(owner), "getattr" in self.own_names
        settings = (name for name, x in held.items() if type(x) in (*PLAIN, float) and not name.startswith("_"))
        return {*(self.names & held.keys()), *(settings if takes_any else ())}

    def library_variables(self, variables: dict[str, Any], names: Collection[str]) -> Fact:
        """Those that a user may have replaced: functions and flags. The rest is the library's own business."""
        package = package_of(variables.get("__name__"))
        if package in sys.stdlib_module_names or package == "stillrun":
            return None

        def counts(value: Any) -> bool:
            is_function = isinstance(value, (*FUNCTIONS, BuiltinMethodType, type, ModuleType))
            return is_function or (package != "torch" and (type(value) in PLAIN or isinstance(value, float)))

        return self.variables(variables, [name for name in names if name in variables and counts(variables[name])])


def is_opaque(kind: type) -> bool:
    package = package_of(kind.__module__)
    is_internal = package == "torch" and not kind.__module__.startswith("torch.distributions")
    return issubclass(kind, OPAQUE) or package == "threading" or is_internal


def contents_of(cell: CellType) -> Any:
    """None if the variable is unbound."""
    try:
        return cell.cell_contents
    except ValueError:
        return None
