"""One recorded graph of an accelerated module: when it holds, and how a call runs on it."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from stillrun._capture.dependencies import Dependencies, Snapshot
from stillrun._capture.recording import Recording
from stillrun._support.errors import NeedsEagerError
from stillrun._trees.flat import Assembler, Flat
from stillrun._weights.executable import Build, Executable, Translate
from stillrun._weights.weight_set import WeightSet

MOST_REMEMBERED_SIZES = 1024

# A recording sees none of these hold, so code that asks for one may take another path where it does.
GRAD_MODES: dict[str, Callable[[Flat], bool]] = {
    "is_grad_enabled": lambda _: torch.is_grad_enabled(),
    "is_inference_mode_enabled": lambda _: torch.is_inference_mode_enabled(),
    "requires_grad": lambda flat: any(getattr(leaf, "requires_grad", False) for leaf in flat.leaves),
}

clock = count()


class Watcher:
    """Has the current snapshot of some dependencies, for all the graphs that share them."""

    def __init__(self, module: nn.Module, dependencies: Dependencies, watchers: "Watchers") -> None:
        self.module, self.dependencies, self.watchers = module, dependencies, watchers
        # With the weights that each graph finds in it, or None for a graph that it contradicts.
        self.seen: tuple[Snapshot, WeakKeyDictionary[Graph, list[Tensor] | None]] | None = None

    def current(self) -> tuple[Snapshot, "WeakKeyDictionary[Graph, list[Tensor] | None]"]:
        if (seen := self.seen) and seen[0].is_current():
            return seen
        with self.watchers.lock:
            self.watchers.forget_stale()
            self.seen = seen = self.seen or (Snapshot(self.module, self.dependencies), WeakKeyDictionary())
            return seen


class Watchers:
    """Those of one accelerated model."""

    def __init__(self, lock: Any) -> None:
        self.lock = lock
        self.all: WeakValueDictionary[tuple[int, Dependencies], Watcher] = WeakValueDictionary()

    def of(self, module: nn.Module, dependencies: Dependencies) -> Watcher:
        return self.all.setdefault((id(module), dependencies), Watcher(module, dependencies, self))

    def forget_stale(self) -> None:
        """A snapshot keeps alive the tensors that it saw."""
        for watcher in list(self.all.values()):
            if watcher.seen and not watcher.seen[0].is_current():
                watcher.seen = None


class Graph:
    """A recording with what it was recorded under, built over the module's current weights."""

    def __init__(
        self,
        recording: Recording,
        tensors: Sequence[Tensor],
        watcher: Watcher,
        snapshot: Snapshot,
        weights: WeightSet,
        translate: Translate,
    ) -> None:
        """`tensors` are the recording's weights."""
        self.recording, self.watcher = recording, watcher
        self.facts = snapshot.facts
        places = {id(tensor): place for place, tensor in enumerate(snapshot.tensors)}
        self.sources = [places.get(id(tensor), tensor) for tensor in tensors]  # Some lie where no snapshot looks.
        self.executable = Executable(weights, translate, recording.shared)
        self.admitted: set[tuple[Any, ...]] = set()  # the sizes that have passed all guards
        self.modes = [name for name in GRAD_MODES if name in recording.dependencies.own_names]
        self.compares_objects = "is" in recording.dependencies.own_names
        self.description, self.example = "", tuple[Any, ...]()
        self.last_use = next(clock)

    def weights(self) -> list[Tensor] | None:
        """Those that the module has now. None if it has changed in another way since the recording."""
        snapshot, found = self.watcher.current()
        if self not in found:
            with self.executable.weights.lock:
                tensors = None
                if snapshot.facts == self.facts:
                    tensors = [snapshot.tensors[x] if isinstance(x, int) else x for x in self.sources]
                    self.executable.forget_tensors()
                found[self] = tensors
        return found[self]

    def run(self, flat: Flat, tensors: Sequence[Tensor]) -> Any:
        """Gives the result and the new state. If a guard fails, the arguments and the module stay as they were."""
        for name in self.modes:
            if GRAD_MODES[name](flat):
                raise NeedsEagerError(f"its code reads {name}, which holds")
        if self.compares_objects and not self.watcher.current()[0].objects.keys().isdisjoint(map(id, flat.objects)):
            raise NeedsEagerError("its code compares by identity, and it is given an object that the module holds")
        build, recording = self.executable.current(tensors), self.recording
        if not recording.guards_follow_writes:
            return self.call(build, flat, tensors)
        sizes = sizes_of(flat)
        if sizes in self.admitted:
            return self.call(build, flat, tensors)
        every = [*flat.leaves, *tensors]
        backups = [(every[i], every[i].detach().clone()) for i in recording.written]
        try:
            result = self.call(build, flat, tensors)
        except ValueError:
            with torch.inference_mode():
                for tensor, backup in backups:
                    tensor.copy_(backup)
            raise
        if not recording.has_data_guards and len(self.admitted) < MOST_REMEMBERED_SIZES:
            self.admitted.add(sizes)
        return result

    def call(self, build: Build, flat: Flat, tensors: Sequence[Tensor]) -> Any:
        assembler = Assembler(build.model((*flat.leaves, *[tensors[i] for i in build.in_place])), flat.objects)
        for edit in self.recording.edits:
            assembler.fill(edit)
        self.last_use = next(clock)
        return assembler.build(self.recording.result)


def sizes_of(flat: Flat) -> tuple[Any, ...]:
    return tuple([leaf.shape for leaf in flat.leaves if isinstance(leaf, Tensor)])
