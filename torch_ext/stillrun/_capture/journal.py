"""Follows what a call reads and changes besides its arguments, and undoes the changes, for a dry run."""

import logging
import os
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import _bootstrap
from multiprocessing.pool import Pool
from queue import Queue
from threading import Thread, active_count
from types import CodeType, MethodDescriptorType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from stillrun import _C
from stillrun._capture.changes import Change, Holder, assignments, items_of, put_items
from stillrun._capture.code import is_users, is_users_module, package_of, variables_of
from stillrun._capture.explorer import PLAIN, Explorer, Fact, contents_of
from stillrun._compat.recording import control_flow_in_python
from stillrun._compat.threads import patched, without_collector
from stillrun._libraries import HOOKS_INSTALLED
from stillrun._support.errors import NeedsEagerError
from stillrun._trees.flat import SYMBOLIC
from stillrun._weights.memory import storage_of

T = TypeVar("T")

REGISTRIES = ("_parameters", "_buffers", "_modules")

# What `nn.Module` keeps for itself. Hooks are looked at apart.
BOOKKEEPING = {*vars(nn.Module()), "__dict__", "__class__", HOOKS_INSTALLED} - {"training"}
UNREAD = BOOKKEEPING - {"__dict__"}

# What runs within these is no part of the model's answer.
SKIPPED = {
    _bootstrap._find_and_load.__code__,  # type: ignore[attr-defined]
    logging.Logger._log.__code__,
    warnings._showwarnmsg.__code__,  # type: ignore[attr-defined]
}

CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "now", "today")

# Code that calls these has others do its work, where no journal looks.
HANDING_OVER = {
    *(Thread.start.__code__, ThreadPoolExecutor.submit.__code__, Queue.put.__code__),
    *(Pool.apply_async.__code__, Pool._map_async.__code__),  # type: ignore[attr-defined]
}


class Journal(Explorer):
    """It keeps each thing as it was when the call first came to it."""

    def __init__(self, keeps_tallies: bool = True) -> None:
        super().__init__()
        self.keeps_tallies = keeps_tallies
        self.names: set[str] = set()
        self.own_names: set[str] = set()
        self.environment: set[str] = set()  # the variables that were asked for
        self.classes: list[type] = []  # of the arguments
        self.functions: list[tuple[CodeType, dict[str, Any]]] = []
        self.attributes: dict[int, tuple[nn.Module, set[str]]] = {}  # which were read, by module
        self.place: Holder = None, ""  # where the walk has come from
        self.finders: list[Callable[[], Iterator[Change]]] = []
        self.inherited: set[tuple[type, str]] = set()  # the attributes whose values in classes have been seen
        self.namespaces: list[Any] = []
        self.assigned_elsewhere: set[tuple[int, str]] = set()
        self.storages: set[int] = set()
        self.overwritten: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self.changes: list[Change] = []
        self.tallies: set[str] = set()
        self.held: list[Tensor] = []
        self.refusal: str | None = None
        self.draws = False  # from a generator that is not PyTorch's
        self.reads_strides = False
        self.reads_data = False
        self.errors: list[Exception] = []  # of operators. The model may catch one.
        self.is_walking = False
        self.has_company = active_count() > 1  # of other threads

    def run(self, work: Callable[[], T], generator: torch.Generator) -> T:
        """Calls `work` on a copy of the generator, and undoes all that it changed but its tallies."""
        generator = generator.clone_state()
        try:
            with (
                control_flow_in_python(),
                without_collector(),  # Its callbacks and finalizers would seem to be the model's code.
                patched(nn.Module, "__getattribute__", self.read_attribute),
                patched(nn.Module, "__setattr__", assign, lambda module, name, _: self.note_other(module, name)),
                patched(type(os.environ), "__getitem__", self.read_environment),
            ):
                return _C.with_generator(generator, lambda: _C.profiled(work, self.add_function, self.add_builtin))
        finally:
            self.undo()

    def undo(self) -> None:
        self.has_company |= active_count() > 1
        for change in [change for find in self.finders for change in find() if not self.is_foreign(change)]:
            if self.keeps_tallies and self.is_tally(change):
                self.tallies.add(change.name)
            else:
                change.put(change.before)
                self.changes.append(change)
        for storage, before in self.overwritten.values():
            storage.copy_(before)
        for part in (self.finders, self.overwritten, self.seen):
            part.clear()

    def is_foreign(self, change: Change) -> bool:
        """Whether another thread must have made it, since no code that ran here names the variable."""
        may_name_any = not self.own_names.isdisjoint(("setattr", "vars", "globals", "__dict__"))
        is_setting = all(type(value) in (*PLAIN, float) for value in change.gained)
        is_nested = change.is_variable and change.name != change.attribute
        return self.has_company and is_nested and is_setting and not may_name_any and change.name not in self.names

    def is_tally(self, change: Change) -> bool:
        """Whether it only counts or lists calls, outside the module. Like a `print`, a graph will leave that out."""
        gained, lost = pytree.tree_leaves(change.gained), change.lost
        if change.module is not None or not gained or any(map(is_data, gained)):
            return False
        if lost:
            if any(type(x) is not int for x in (*lost, *gained)) or sum(gained) <= sum(lost):
                return False
        elif self.reads_data:  # What it lists may be what it has read.
            constants = [x for code, _ in self.functions if is_users(code) for x in code.co_consts]
            if any(type(x) in (bool, int, float) and x not in constants for x in gained):
                return False
        return not any(is_users(code) and change.name in variables_of(code).used for code, _ in self.functions)

    def refuse(self, reason: str) -> NoReturn:
        """The reason stands even if the model catches the error."""
        self.refusal = self.refusal or reason
        raise NeedsEagerError(reason)

    def hold(self, tensor: Tensor) -> Tensor:
        """For a constant that the recording itself has made."""
        self.held.append(tensor)
        return tensor

    def note_other(self, module: nn.Module, name: str) -> None:
        self.assigned_elsewhere.add((id(module), name))

    # What the call does.

    def read_attribute(self, read: Callable[..., Any], module: nn.Module, name: str) -> Any:
        known = self.attributes.get(id(module))
        if not (known and (name in known[1] or name in UNREAD)) and not self.is_walking:
            _C.unprofiled(self.add_attribute, module, name, read(module, "__dict__"))
        return read(module, name)

    def read_environment(self, read: Callable[..., Any], environment: Any, name: str) -> Any:
        self.environment.add(name)
        return read(environment, name)

    def add_attribute(self, module: nn.Module, name: str, own: dict[str, Any]) -> None:
        if id(module) not in self.attributes:
            self.attributes[id(module)] = module, set()
            self.add_module(module, own)
        if name == "__dict__" and package_of(sys._getframe(3).f_globals.get("__name__")) in ("torch", "stillrun"):
            return  # They look up a name that was asked for, and read no others.
        self.attributes[id(module)][1].add(name)
        for each in [*own] if name == "__dict__" else [name]:
            if type(own.get(each)) not in PLAIN and each not in BOOKKEEPING:
                with self.walking(module, each):
                    self.visit(own[each], each)
        if (type(module), name) not in self.inherited and name not in BOOKKEEPING:
            self.inherited.add((type(module), name))
            with self.walking(None, ""):
                self.visit(tuple(vars(base).get(name) for base in type(module).__mro__), name)

    def add_module(self, module: nn.Module, own: dict[str, Any]) -> None:
        if not own:  # The call is making it.
            return
        if isinstance(module, torch.jit.ScriptModule):
            self.on_hidden(module)
        for held in (own, *[own[name] for name in REGISTRIES]):
            self.finders.append(partial(self.assignments, module, held, held.copy()))
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if type(tensor) in (Tensor, nn.Parameter):
                self.add_tensor(tensor)

    def add_classes(self, classes: Iterable[type]) -> None:
        self.classes = [kind for kind in dict.fromkeys(classes) if is_users_module(kind.__module__)]
        with self.walking(None, ""):
            self.visit(tuple(self.classes), "")

    def assignments(self, module: nn.Module, held: dict[str, Any], before: dict[str, Any]) -> Iterator[Change]:
        for change in assignments((module, ""), held, before, held):
            if change.name not in BOOKKEEPING and (id(module), change.name) not in self.assigned_elsewhere:
                yield replace(change, attribute=change.name)

    def add_function(self, code: CodeType, variables: dict[str, Any]) -> bool:
        if code in SKIPPED:
            return False
        if code.co_name == "compile_wrapper" and variables.get("__name__") == "torch._dynamo.eval_frame":
            self.refuse("a part of it is under torch.compile")
        if code in HANDING_OVER:
            self.refuse("it hands work to another thread")
        if package_of(variables.get("__name__")) == "stillrun":
            return True
        self.functions.append((code, variables))
        if is_users(code):
            self.own_names.update(code.co_names, variables_of(code).words)
        self.names.update(code.co_names, self.own_names if is_users(code) else ())
        if is_users(code) or "random" in code.co_names:
            with self.walking(None, ""):
                names = variables_of(code).globals
                self.variables(variables, names) if is_users(code) else self.library_variables(variables, names)
                for namespace in list(self.namespaces):
                    if not vars(namespace).keys().isdisjoint(code.co_names):
                        super().namespace(namespace)
        return True

    def add_builtin(self, function: Any) -> None:
        owner, name = function.__self__, function.__name__
        self.reads_strides |= isinstance(owner, Tensor) and name in ("is_contiguous", "stride")
        if isinstance(owner, random.Random) or name in ("urandom", "getrandom"):
            self.draws = True
            self.refuse("it draws from Python's random")
        if isinstance(owner, torch.Generator):
            self.refuse(f"it calls {name} on a generator of random numbers")
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        definers = (base for base in bases if isinstance(vars(base).get(name), MethodDescriptorType))
        package = package_of(function.__module__ or next(definers, object).__module__)
        if package in ("time", "datetime") and name.removesuffix("_ns") in CLOCKS:
            self.refuse("it reads the clock")
        if package not in (*sys.stdlib_module_names, "torch", "numpy", "stillrun") or name == "_to_dlpack":
            self.refuse(f"it calls {package}'s {name}, which is no operator")

    def before_write(self, tensor: Tensor) -> None:
        if (key := storage_of(tensor)) and key in self.storages and key not in self.overwritten:
            with torch._C._DisableTorchDispatch():
                self.overwritten[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()

    def as_it_is_now(self, value: Any) -> Any:
        """A copy, if it is a tensor whose values will be put back."""
        return value.clone() if isinstance(value, Tensor) and storage_of(value) in self.overwritten else value

    # What the walk finds.

    @contextmanager
    def walking(self, module: nn.Module | None, attribute: str) -> Iterator[None]:
        self.place, self.is_walking = (module, attribute), True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self.is_walking = False

    def add_tensor(self, tensor: Tensor) -> None:
        self.storages.add(storage_of(tensor))

    def on_tensor(self, tensor: Tensor) -> None:
        self.add_tensor(tensor)

    def function(self, value: Any, name: str) -> Fact:
        """Its variables are not the module's state, though an attribute holds it."""
        outer, self.place = self.place, (None, "")
        facts = super().function(value, name)
        self.place = outer
        return facts

    def namespace(self, owner: Any) -> Fact:
        """Code that has yet to run may use more of its names."""
        self.namespaces.append(owner)
        return super().namespace(owner)

    def watch(self, name: str, where: Hashable, read: Callable[[], list[Any]], put: Callable[[Any], object]) -> None:
        place, before = self.place, read()

        def find() -> Iterator[Change]:
            if list(map(id, now := read())) != list(map(id, before)):
                yield Change(*place, name, where, before, now, put)

        self.finders.append(find)

    def on_container(self, container: Any, name: str) -> None:
        if not isinstance(container, frozenset):
            self.watch(name, id(container), partial(items_of, container), partial(put_items, container))

    def on_variables(self, owner: Any, names: Collection[str] | None) -> None:
        held = owner if type(owner) is dict else vars(owner)

        def read() -> dict[str, Any]:
            return dict(held) if names is None else {name: held[name] for name in names if name in held}

        place, before = self.place, read()
        self.finders.append(lambda: assignments(place, owner if isinstance(owner, type) else held, before, read()))

    def on_attribute(self, owner: Any, attribute: str, name: str) -> None:
        def read() -> list[Any]:
            return [contents_of(owner) if attribute == "cell_contents" else getattr(owner, attribute, None)]

        self.watch(name, (id(owner), attribute), read, lambda values: setattr(owner, attribute, *values))

    def on_array(self, array: Any, name: str) -> None:
        before = array.copy()

        def find() -> Iterator[Change]:
            if array.tobytes() != before.tobytes():
                self.refusal = self.refusal or f"it writes to the array '{name}'"
                yield Change(None, "", name, id(array), [before], [array.copy()], lambda x: array.__setitem__(..., *x))

        self.finders.append(find)

    def on_generator(self, generator: Any) -> None:
        owner = getattr(generator, "bit_generator", generator)
        read = owner.__getstate__ if owner is generator else lambda: owner.state
        put = owner.set_state if owner is generator else partial(setattr, owner, "state")
        before = read()

        def find() -> Iterator[Change]:
            if pickle.dumps(now := read()) != pickle.dumps(before):
                self.draws, self.refusal = True, "it draws from NumPy's random"
                yield Change(None, "", "", id(owner), [before], [now], lambda states: put(*states))

        self.finders.append(find)

    def on_hidden(self, value: object) -> None:
        self.refuse(f"it uses a {type(value).__name__}, whose state cannot be watched")


def assign(original: Callable[..., None], *args: Any) -> None:
    original(*args)


def is_data(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, SYMBOLIC) and getattr(value.node, "varies", True))
