"""Follows what a call reads and changes besides its arguments, and undoes the changes, for a dry run."""

import logging
import operator
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import _bootstrap
from types import CodeType, MethodDescriptorType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from stillrun import _C
from stillrun._capture.code import is_users, package_of, variables_of
from stillrun._capture.explorer import PLAIN, Explorer, Fact, contents_of
from stillrun._compat.recording import control_flow_in_python
from stillrun._compat.threads import patched, without_collector
from stillrun._libraries import HOOKS_INSTALLED
from stillrun._support.errors import NeedsEagerError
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

ABSENT = object()


@dataclass(frozen=True)
class Change:
    """Something that the call has left otherwise than it found it."""

    module: nn.Module | None  # whose attribute it is, or lies within
    attribute: str
    name: str  # of the variable or the attribute that holds it most nearly
    gained: list[Any]
    undo: Callable[[], object]


class Journal(Explorer):
    """It keeps each thing as it was when the call first came to it."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.functions: list[tuple[CodeType, dict[str, Any]]] = []
        self.attributes: dict[int, tuple[nn.Module, set[str]]] = {}  # which were read, by module
        self.place: tuple[nn.Module | None, str] = None, ""  # where the walk has come from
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
        self.errors: list[Exception] = []  # of operators. The model may catch one.
        self.is_walking = False

    def run(self, work: Callable[[], T], generator: torch.Generator) -> T:
        """Calls `work` on a copy of the generator, and undoes all that it changed but its tallies."""
        generator = generator.clone_state()
        try:
            with (
                control_flow_in_python(),
                without_collector(),  # Its callbacks and finalizers would seem to be the model's code.
                patched(nn.Module, "__getattribute__", self.read_attribute),
                patched(nn.Module, "__setattr__", assign, lambda module, name, _: self.note_other(module, name)),
            ):
                return _C.with_generator(generator, lambda: _C.profiled(work, self.add_function, self.add_builtin))
        finally:
            self.undo()

    def undo(self) -> None:
        for change in [change for find in self.finders for change in find()]:
            if self.is_tally(change):
                self.tallies.add(change.name)
            else:
                change.undo()
                self.changes.append(change)
        for storage, before in self.overwritten.values():
            storage.copy_(before)
        for part in (self.finders, self.overwritten, self.seen):
            part.clear()

    def is_tally(self, change: Change) -> bool:
        """Whether it only counts or lists calls, outside the module. Like a `print`, a graph will leave that out."""
        is_data = any(isinstance(x, Tensor | torch.SymFloat) for x in pytree.tree_leaves(change.gained))
        if change.module is not None or is_data or not change.gained:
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

    def assignments(self, module: nn.Module, held: dict[str, Any], before: dict[str, Any]) -> Iterator[Change]:
        for name, old in differences(before, held):
            if name not in BOOKKEEPING and (id(module), name) not in self.assigned_elsewhere:
                yield Change(module, name, name, [held.get(name)], partial(put_back, held, name, old))

    def add_function(self, code: CodeType, variables: dict[str, Any]) -> bool:
        if code in SKIPPED:
            return False
        if code.co_name == "compile_wrapper" and variables.get("__name__") == "torch._dynamo.eval_frame":
            self.refuse("a part of it is under torch.compile")
        if package_of(variables.get("__name__")) == "stillrun":
            return True
        self.functions.append((code, variables))
        new = set(code.co_names) - self.names
        self.names |= new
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

    def watch(self, name: str, read: Callable[[], list[Any]], restore: Callable[[], object]) -> None:
        place, before = self.place, read()

        def find() -> Iterator[Change]:
            now, known = read(), set(map(id, before))
            if list(map(id, now)) != list(map(id, before)):
                yield Change(*place, name, [item for item in now if id(item) not in known] or [None], restore)

        self.finders.append(find)

    def on_container(self, container: Any, name: str) -> None:
        if isinstance(container, frozenset):
            return
        before = dict(container) if isinstance(container, dict) else list(container)

        def restore() -> None:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(before)

        self.watch(name, lambda: [*container, *(container.values() if isinstance(container, dict) else ())], restore)

    def on_variables(self, owner: Any, names: Collection[str] | None) -> None:
        held = owner if type(owner) is dict else vars(owner)
        place, before = self.place, {name: held[name] for name in (held if names is None else names) if name in held}

        def find() -> Iterator[Change]:
            now = held if names is None else {name: held[name] for name in names if name in held}
            for name, old in differences(before, now):
                undo = partial(put_back, owner if isinstance(owner, type) else held, name, old)
                yield Change(*place, name, [now.get(name)], undo)

        self.finders.append(find)

    def on_attribute(self, owner: Any, attribute: str, name: str) -> None:
        def read() -> list[Any]:
            return [contents_of(owner) if attribute == "cell_contents" else getattr(owner, attribute, None)]

        self.watch(name, read, partial(setattr, owner, attribute, *read()))

    def on_array(self, array: Any, name: str) -> None:
        before = array.copy()

        def find() -> Iterator[Change]:
            if array.tobytes() != before.tobytes():
                self.refusal = self.refusal or f"it writes to the array '{name}'"
                yield Change(None, "", name, [], partial(array.__setitem__, ..., before))

        self.finders.append(find)

    def on_generator(self, generator: Any) -> None:
        owner = getattr(generator, "bit_generator", generator)
        before = owner.__getstate__() if owner is generator else owner.state
        restore = partial(owner.set_state, before) if owner is generator else partial(setattr, owner, "state", before)

        def find() -> Iterator[Change]:
            if pickle.dumps(owner.__getstate__() if owner is generator else owner.state) != pickle.dumps(before):
                self.draws, self.refusal = True, "it draws from NumPy's random"
                yield Change(None, "", "", [], restore)

        self.finders.append(find)

    def on_hidden(self, value: object) -> None:
        self.refuse(f"it uses a {type(value).__name__}, whose state cannot be watched")


def assign(original: Callable[..., None], *args: Any) -> None:
    original(*args)


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each name that stands for another object now, with the one that it stood for."""
    if before.keys() == now.keys() and all(map(operator.is_, before.values(), now.values())):
        return []
    pairs = [(name, before.get(name, ABSENT)) for name in {**before, **now}]
    return [(name, old) for name, old in pairs if now.get(name, ABSENT) is not old]


def put_back(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif value is ABSENT:
        owner.pop(name, None)
    else:
        owner[name] = value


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
