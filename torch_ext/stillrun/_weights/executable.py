"""Keeps one graph of a live module built over the current values of its weights."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from weakref import WeakSet

from torch import Tensor

from stillrun import _C
from stillrun._model import Model
from stillrun._support.call import Call
from stillrun._weights.draft import Draft
from stillrun._weights.freed import Freed
from stillrun._weights.record import Record
from stillrun._weights.weight_set import WeightSet

# Packing a weight costs about as much as it saves in so many calls. One that changes more often is read in place.
CALLS_TO_REPAY = 16

# Takes the graph's weights, and what is to stand for those that are constants. The others become arguments.
Translate = Callable[[Sequence[Tensor], Mapping[int, Tensor]], Draft]

executables: WeakSet["Executable"] = WeakSet()


@dataclass(frozen=True)
class Build:
    """A model, and the weights that it was built over, by their places among the graph's."""

    model: Model
    packed: dict[int, Record]
    in_place: list[int]  # It takes these as arguments.
    offsets: list[int]  # of the packed ones, within their storages
    watch: _C.WriteWatch
    next_review: float  # in calls. By then a weight that is read in place may have come to rest.


class Executable:
    """A graph whose weights may change. It packs anew those that have, and needs no new capture for that."""

    def __init__(self, weights: WeightSet, translate: Translate, never_packed: Set[int]) -> None:
        self.weights, self.translate, self.never_packed = weights, translate, never_packed
        self.build: Build | None = None
        self.calls = self.reviewed_at = 0
        self.records: dict[int, Record] = {}
        self.quick_changes: Counter[int] = Counter()  # how many in a row
        executables.add(self)

    def current(self, tensors: Sequence[Tensor]) -> Build:
        """Gives what a call runs on. The common case is one look in C++."""
        self.calls += 1
        build = self.build
        if build is None or self.calls >= build.next_review or build.watch.sees_change():
            return self.review(tensors)
        return build

    def forget_tensors(self) -> None:
        """Says that the next call may bring other tensors."""
        self.build = self.build and replace(self.build, next_review=0)

    def review(self, tensors: Sequence[Tensor], calibration: Sequence[Sequence[object]] = ()) -> Build:
        """Builds again unless all packed weights have the same values. `calibration` has sets of the graph's inputs."""
        with self.weights.lock:
            old, self.build = self.build, None
            places = [i for i in range(len(tensors)) if i not in self.never_packed]
            watch = watch_of(tensors, places)  # It comes first, so that no write is missed.
            found = self.weights.records_of([tensors[i] for i in places])
            packed = self.choose_packed(dict(zip(places, found, strict=True)))
            is_settled = len(packed) == len(places)
            if not is_settled:
                watch = watch_of(tensors, packed)
            in_place = [i for i in range(len(tensors)) if i not in packed]
            offsets = [int(tensors[i].storage_offset()) for i in packed]
            if old and (old.packed, old.offsets) == (packed, offsets) and not calibration:
                model = old.model
            else:
                del old
                release_outdated()
                rest = [tensors[i] for i in in_place]
                model = self.pack(tensors, packed, [Call(((*inputs, *rest),), {}) for inputs in calibration])
            patience = max(4 * CALLS_TO_REPAY, self.calls // 2)
            next_review = math.inf if is_settled else self.calls + patience
            self.build = build = Build(model, packed, in_place, offsets, watch, next_review)
            return build

    def choose_packed(self, found: Mapping[int, Record | None]) -> dict[int, Record]:
        """All that can be watched, but for those that keep changing. Rounding changes the answer, so it never stops."""
        is_soon = self.calls - self.reviewed_at < CALLS_TO_REPAY
        records = {i: record for i, record in found.items() if record}
        for i, record in records.items():
            old, was_restless = self.records.get(i, record), self.quick_changes[i] > 1
            if old is record:
                self.quick_changes[i] *= is_soon
            elif not (old.packed and old.packed.is_rounded()):
                self.quick_changes[i] = self.quick_changes[i] + 1 if is_soon or was_restless else 1
        self.records, self.reviewed_at = records, self.calls
        return {i: record for i, record in records.items() if self.quick_changes[i] <= 1}

    def pack(self, tensors: Sequence[Tensor], records: Mapping[int, Record], calibration: Sequence[Call]) -> Model:
        if not calibration and not all(record.packed for record in records.values()):
            self.weights.before_packing()
        stand_ins = {i: record.packed.stand_in(tensors[i]) for i, record in records.items() if record.packed}
        constants = {i: tensors[i] for i in records} | stand_ins
        draft = self.translate(tensors, constants)
        model = self.weights.build(draft, list(stand_ins.values()), calibration)
        built = dict(model._engine.tensors())
        by_source = {id(source): built[attribute] for attribute, source in draft.tensors.items() if attribute in built}
        for i, record in records.items():
            if not record.packed and id(tensors[i]) in by_source:
                record.packed = _C.PackedWeight.of(by_source[id(tensors[i])])
        return model


def watch_of(tensors: Sequence[Tensor], places: Iterable[int]) -> _C.WriteWatch:
    return _C.WriteWatch([tensors[i] for i in places if not isinstance(tensors[i], Freed)], [])


def release_outdated() -> None:
    """Lets go of the packed weights that no module has any more, or graphs that are seldom called would keep them."""
    for executable in list(executables):
        if (build := executable.build) and any(record.is_outdated() for record in build.packed.values()):
            executable.build = None
        for record in executable.records.values():
            record.packed = None if record.is_outdated() else record.packed
