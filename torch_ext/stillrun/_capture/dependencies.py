"""What a recorded graph depends on, and a quick way to tell whether that still holds."""

import os
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stillrun import _C
from stillrun._capture.code import is_users, is_users_module, variables_of
from stillrun._capture.explorer import Explorer, Fact, Identity
from stillrun._capture.journal import BOOKKEEPING, REGISTRIES, Journal
from stillrun._capture.state import Place, module_at

HOOKS = ("_forward_hooks", "_forward_pre_hooks")


@dataclass(frozen=True)
class Dependencies:
    """Where a call has looked, without what it found there. So graphs for different values can share one."""

    attributes: frozenset[tuple[type, tuple[str, ...]]]  # of modules, by class
    globals: tuple[tuple[Identity, tuple[str, ...], bool], ...]  # each dict, its names, and whether it is the user's
    names: frozenset[str]
    own_names: frozenset[str]
    classes: tuple[type, ...]
    environment: frozenset[bytes]
    tallies: frozenset[str]  # The variables that it only adds to.
    state: frozenset[Place]  # The graph takes and gives these.

    @staticmethod
    def of(journal: Journal, state: Iterable[Place]) -> "Dependencies":
        attributes: dict[type, set[str]] = defaultdict(set)
        for module, names in journal.attributes.values():
            attributes[type(module)] |= names
        variables: dict[tuple[Identity, bool], set[str]] = defaultdict(set)
        for code, held in journal.functions:
            variables[Identity(held), is_users(code)] |= (
                variables_of(code).globals if is_users(code) else {*code.co_names}
            )
            for name in filter(is_users_module, variables_of(code).imports if is_users(code) else ()):
                if name in sys.modules:
                    variables[Identity(vars(sys.modules[name])), True].update(code.co_names)
        ordered = sorted(variables.items(), key=lambda item: (id(item[0][0].value), item[0][1]))
        codes = [code for code, _ in journal.functions]
        return Dependencies(
            frozenset((kind, tuple(sorted(names))) for kind, names in attributes.items()),
            tuple((held, tuple(sorted(names)), is_own) for (held, is_own), names in ordered),
            frozenset({*journal.names, *(code.co_name for code in codes)}),
            frozenset(journal.own_names),
            tuple(journal.classes),
            frozenset(map(os.fsencode, journal.environment)),
            frozenset(journal.tallies),
            frozenset(state),
        )


class Snapshot(Explorer):
    """What those places hold now. A graph is right while the facts are equal to those that it was recorded under.

    Of a tensor the facts have the layout, and not the values. `tensors` has each, in an order that the facts decide.
    """

    def __init__(self, root: nn.Module, dependencies: Dependencies) -> None:
        super().__init__()
        self.names, self.own_names, self.tallies = dependencies.names, dependencies.own_names, dependencies.tallies
        self.tree = set(map(id, root.modules()))
        self.read = dict(dependencies.attributes)
        self.state = {(id(module), name) for path, name in dependencies.state for module in module_at(root, path)}
        self.classes: dict[type, Fact] = {}
        self.verdicts: dict[int, tuple[Fact, bool]] = {}
        self.tensors: list[Tensor] = []
        self.watch = _C.AttributeWatch()
        self.polls: list[Callable[[], bool]] = []  # for what that cannot watch
        environment = os.environb._data  # type: ignore[attr-defined]
        self.watch.add_keys(environment, dependencies.environment)
        self.facts = (
            self.visit((root, *dependencies.classes), ""),
            *(
                self.variables(held.value, names) if is_own else self.library_variables(held.value, names)
                for held, names, is_own in dependencies.globals
            ),
            frozenset((key, environment[key]) for key in dependencies.environment if key in environment),
        )
        self.layouts = _C.WriteWatch([], self.tensors)
        self.objects = self.seen if "is" in self.own_names else {}  # by id
        del self.seen

    def is_current(self) -> bool:
        return not (self.watch.sees_change() or self.layouts.sees_change() or any(poll() for poll in self.polls))

    def has(self, facts: Fact) -> bool:
        """Whether they are its own. It is asked on each call, and comparing takes long."""
        if id(facts) not in self.verdicts:
            self.verdicts[id(facts)] = facts, facts == self.facts
        return self.verdicts[id(facts)][1]

    def is_ignored(self, name: str) -> bool:
        return name in self.tallies

    def on_tensor(self, tensor: Tensor) -> Fact:
        self.tensors.append(tensor)
        sizes = (
            None if tensor.is_nested else (tensor.shape, tensor.stride() if tensor.layout == torch.strided else None)
        )
        flags = [self.flag(tensor, name) for name in ("requires_grad", "grad") if name in self.own_names]
        return len(self.tensors), tensor.dtype, tensor.device, sizes, *flags

    def flag(self, tensor: Tensor, name: str) -> Fact:
        return self.attribute(tensor, name, name) if tensor.is_leaf else None

    def on_module(self, module: nn.Module) -> Fact:
        kind, own = type(module), vars(module)
        read = self.read.get(kind, ())
        names = [
            x
            for x in (own if "__dict__" in read else read)
            if x not in BOOKKEEPING and (id(module), x) not in self.state
        ]
        names += () if id(module) in self.tree else HOOKS  # Those within it are looked at apart.
        self.watch.add_type_of(module)
        self.watch.add_keys(own, [*names, *REGISTRIES])
        facts = [self.class_of(kind, read), *((name, self.visit(own[name], name)) for name in names if name in own)]
        for registry in (own[name] for name in REGISTRIES):
            items = [(name, value) for name, value in registry.items() if (id(module), name) not in self.state]
            if len(items) == len(registry):
                self.watch.add_dict(registry)
            else:
                self.watch.add_keys(registry, [*dict(items), *names])
            facts += [(name, self.visit(value, name)) for name, value in items]
        return tuple(facts)

    def class_of(self, kind: type, read: Collection[str]) -> Fact:
        """Its methods and its own attributes."""
        if kind not in self.classes:
            self.classes[kind] = None
            names = [name for name in (*read, "__call__") if name not in BOOKKEEPING]
            self.classes[kind] = Identity(kind), *(self.variables(base, names) for base in kind.__mro__[:-1])
        return self.classes[kind]

    def on_container(self, container: Any, name: str) -> None:
        if isinstance(container, dict):
            self.watch.add_dict(container)
        elif isinstance(container, list):
            self.watch.add_list(container)
        may_be_reordered = type(container) is OrderedDict and len(container) > 1
        if may_be_reordered or not isinstance(container, dict | list | frozenset):
            items = list(container)
            self.polls.append(lambda: list(map(id, container)) != list(map(id, items)))

    def on_variables(self, owner: Any, names: Collection[str] | None) -> None:
        if names is None:
            self.watch.add_dict(vars(owner))
            self.watch.add_type_of(owner)
        elif names and isinstance(owner, type):
            self.watch.add_class(owner, names)
        elif names:
            self.watch.add_keys(owner if type(owner) is dict else vars(owner), names)

    def on_attribute(self, owner: object, attribute: str, name: str) -> None:
        self.watch.add_attribute(owner, attribute)

    def on_array(self, array: Any, name: str) -> None:
        self.watch.add_array(array)
