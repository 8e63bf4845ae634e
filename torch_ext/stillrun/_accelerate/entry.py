"""Finds the graph for each call of one module, and records one where there is none."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stillrun._accelerate.checks import Checker, FailedInEager
from stillrun._accelerate.freeing import substituting
from stillrun._accelerate.graph import MOST_REMEMBERED_SIZES, Graph, Watcher, Watchers, sizes_of
from stillrun._accelerate.job import Job
from stillrun._accelerate.translation import draft_of
from stillrun._capture.explorer import Fact
from stillrun._capture.recording import Example, NewState, Refusal, take_apart
from stillrun._capture.state import Place, read_state, write_state
from stillrun._compat.threads import without_collector
from stillrun._support.errors import (
    DataGuardError,
    GuardError,
    NeedsEagerError,
    is_out_of_memory,
    naming_lack_of_memory,
)
from stillrun._support.messages import cause_of
from stillrun._trees.flat import Flat, Form, describe
from stillrun._weights.executable import CALLS_TO_REPAY
from stillrun._weights.freed import Freed
from stillrun._weights.record import Record
from stillrun._weights.weight_set import WeightSet

# A number or an attribute that keeps changing must not go on making graphs. Calls that find one earn the right to more.
ALLOWANCE = 24
MOST_GRAPHS = 32

# Each path that depends on data is tried in turn, so with more of them eager is quicker.
MOST_PATHS = 8

# A kind of call that was refused is tried again when the module has changed, but only so often.
MOST_REFUSALS = 3


class CallError(NeedsEagerError):
    """The call has raised this error's cause, as it probably does in eager. `remember` is for when it does not."""

    def __init__(self, reason: str, remember: Callable[[], None] = lambda: None) -> None:
        super().__init__(reason)
        self.remember = remember


class Owner(Protocol):
    """What the entry points of one model share."""

    root: nn.Module
    weights: WeightSet
    watchers: Watchers

    def adopt(self, graph: Graph) -> None: ...
    def refuse_gradients(self) -> None: ...


@dataclass
class Variants:
    """The graphs for one form of call, each for some sizes, some path or some state of the module."""

    graphs: list[Graph] = field(default_factory=list)  # The last that ran is the first. It is replaced, never edited.
    by_sizes: dict[tuple[Any, ...], Graph] = field(default_factory=dict)
    refusals: list[tuple[str, Watcher, Fact]] = field(default_factory=list)  # each with the facts of its time
    paths: int = 1
    final_refusal: str = ""

    def refusal(self) -> str:
        reasons = (reason for reason, watcher, facts in self.refusals if watcher.current()[0].has(facts))
        return self.final_refusal or next(reasons, "")

    def keep(self, graphs: list[Graph]) -> None:
        self.graphs, self.by_sizes = graphs, {}


class Entry:
    """A module that is called from outside, with its graphs."""

    def __init__(self, module: nn.Module, owner: Owner) -> None:
        self.module, self.owner, self.lock = module, owner, owner.weights.lock
        self.table: dict[tuple[Hashable, Form, torch.dtype], Variants] = {}
        self.state: list[Place] = []
        self.excused: set[Place] = set()  # What no graph can carry gets one call in eager, which may settle it.
        self.allowance, self.denials = float(ALLOWANCE), 0
        self.cache_layouts: dict[Hashable, Any] = {}  # What it fills an empty cache with, by the kinds of the layers.

    def graphs(self) -> list[Graph]:
        return [graph for variants in self.table.values() for graph in variants.graphs]

    def run(self, forward: Callable[..., Any], job: Job) -> Any:
        """A module that keeps state takes one call at a time."""
        while True:
            try:
                if not self.state:
                    return self.answer(forward, job, ())[0]
                with self.lock:
                    result, state = self.answer(forward, job, places := self.state)
                    write_state(self.module, places, state)
                    return result
            except NewState as found:
                self.add_state(found.places)

    def add_state(self, places: list[Place]) -> None:
        with self.lock:
            if new := [place for place in places if place not in self.state]:
                if not self.excused.issuperset(new):
                    self.excused.update(new)
                    Flat().add(read_state(self.module, new))
                self.state, self.table = self.state + new, {}

    def answer(self, forward: Callable[..., Any], job: Job, places: Sequence[Place]) -> Any:
        """Gives the result and the new state."""
        flat, form = take_apart(job.arguments, self.module, places)
        if torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in flat.leaves):
            self.owner.refuse_gradients()
        key = job.label, form, torch.get_default_dtype()
        failures: dict[Graph, Exception | None] = {}
        if (variants := self.table.get(key)) and (outcome := self.try_graphs(variants, flat, failures)):
            return outcome
        if variants and (reason := variants.refusal()):
            raise NeedsEagerError(reason)
        with self.lock:
            if len(places) != len(self.state):
                raise NewState([])
            variants = self.table.get(key) or Variants()
            if outcome := self.try_graphs(variants, flat, failures):  # Another thread has recorded one.
                return outcome
            self.admit(variants, is_new_path=any(isinstance(error, DataGuardError) for error in failures.values()))
            self.table[key] = variants
            return self.capture_and_run(forward, job, flat, variants)

    def try_graphs(self, variants: Variants, flat: Flat, failures: dict[Graph, Exception | None]) -> Any:
        """None if none fits. Those in `failures` are skipped."""
        graphs = variants.graphs
        if sizes := sizes_of(flat) if len(graphs) > 1 else None:
            graphs = [variants.by_sizes.get(sizes, graphs[0]), *graphs]
        for graph in graphs:
            if graph not in failures and (outcome := self.try_graph(graph, flat, failures)):
                self.allowance = min(self.allowance + 1 / CALLS_TO_REPAY, ALLOWANCE)
                if failures:
                    self.prefer(variants, graph, sizes)
                return outcome
        return None

    def prefer(self, variants: Variants, graph: Graph, sizes: Any) -> None:
        with self.lock:
            if graph in variants.graphs:
                variants.graphs = sorted(variants.graphs, key=lambda other: other is not graph)
                if sizes in variants.by_sizes or len(variants.by_sizes) < MOST_REMEMBERED_SIZES:
                    variants.by_sizes[sizes] = graph

    def try_graph(self, graph: Graph, flat: Flat, failures: dict[Graph, Exception | None]) -> Any:
        if (tensors := graph.weights()) is None:
            failures[graph] = None
            return None
        try:
            return graph.run(flat, tensors)
        except GuardError as error:
            failures[graph] = error.with_traceback(None)
            return None
        except Exception as error:
            if isinstance(error, NeedsEagerError) or graph.recording.written or is_out_of_memory(error):
                raise
            raise CallError(f"its graph has failed. {cause_of(error)}") from error

    def admit(self, variants: Variants, is_new_path: bool) -> None:
        """Raises unless one more recording is worth its cost."""
        if is_new_path and variants.paths == MOST_PATHS:
            variants.final_refusal = f"its path depends on the values in its tensors, in over {MOST_PATHS} ways"
            variants.keep([])
        if reason := variants.refusal():
            raise NeedsEagerError(reason)
        if self.allowance < 1:
            self.denials += 1
            if self.denials < 4 * CALLS_TO_REPAY or self.denials.bit_count() > 1:  # ever more rarely
                raise NeedsEagerError(
                    f"it has needed {ALLOWANCE} graphs, for a number, a size or an attribute that keeps changing"
                )
        variants.paths += is_new_path

    def capture_and_run(self, forward: Callable[..., Any], job: Job, flat: Flat, variants: Variants) -> Any:
        small = [job.miniature()] if job.miniature and (job.needs_miniature or not variants.graphs) else []
        for example in small if job.needs_miniature else [*small, job]:
            try:
                graph = self.capture(forward, example)
            except Refusal as refusal:
                self.remember(variants, refusal)
                raise NeedsEagerError(str(refusal)) from refusal
            except FailedInEager as failure:
                if example is not job:
                    continue
                remember = partial(self.remember, variants, failure.refusal)
                raise CallError(str(failure.refusal), remember) from failure.__cause__
            variants.keep([graph, *variants.graphs])
            self.charge()
            if outcome := self.try_graph(graph, flat, {}):
                return outcome
            if graph.weights() is None:
                raise NeedsEagerError("the module changed while it was recorded")
        variants.final_refusal = "no graph that is recorded for it takes it"
        raise NeedsEagerError(variants.final_refusal)

    def remember(self, variants: Variants, refusal: Refusal) -> None:
        with self.lock:
            watcher = self.owner.watchers.of(self.module, refusal.dependencies)
            variants.refusals = [*variants.refusals, (str(refusal), watcher, watcher.current()[0].facts)]
            if len(variants.refusals) == MOST_REFUSALS:
                variants.final_refusal, variants.refusals = str(refusal), []
            self.charge()

    def charge(self) -> None:
        """For a recording. What has not been used for longest makes room."""
        self.allowance = max(self.allowance - 1, 0)
        kept = set(sorted(self.graphs(), key=lambda graph: graph.last_use)[-MOST_GRAPHS:])
        for variants in self.table.values():
            if not kept.issuperset(variants.graphs):
                variants.keep([graph for graph in variants.graphs if graph in kept])
        for key in [key for key, variants in self.table.items() if not variants.graphs][:-MOST_GRAPHS]:
            del self.table[key]

    def example_of(self, forward: Callable[..., Any], job: Job) -> Example:
        return Example.of(self.module, forward, job.function, job.arguments, self.state, job.scratch)

    def calibrate(self, forward: Callable[..., Any], jobs: Sequence[Job]) -> list[Record]:
        """Captures the first job, and rounds the weights by what all of them show. Gives those weights."""
        flats, forms = zip(*(take_apart(job.arguments, self.module, self.state) for job in jobs), strict=True)
        if len(set(forms)) > 1:
            raise NeedsEagerError("its sets differ in their arguments")
        try:
            graph = self.capture(forward, jobs[0], [flat.leaves for flat in flats])
        except NewState as found:
            self.add_state(found.places)
            return self.calibrate(forward, jobs)
        variants = self.table.setdefault((None, forms[0], torch.get_default_dtype()), Variants())
        variants.keep([*(other for other in variants.graphs if other.facts != graph.facts), graph])
        return list(graph.executable.records.values())

    def capture(self, forward: Callable[..., Any], job: Job, calibration: Sequence[Sequence[Any]] = ()) -> Graph:
        """Records the job, builds its graph and checks that. `calibration` has sets of its leaves."""
        owner, example = self.owner, self.example_of(forward, job)
        for parameter in self.module.parameters():
            if isinstance(parameter, Freed):
                parameter.record_in(owner.weights)
        checker = Checker(job, example, owner.weights.quantization, owner.watchers)
        name = type(self.module).__name__
        with naming_lack_of_memory(f"capture {name}"), substituting(owner.weights), without_collector():
            recording, tensors = checker.record()
            translate = partial(draft_of, recording.module, owner.root, job.settings)
            graph = Graph(recording, tensors, checker.watcher, checker.snapshot, owner.weights, translate)
            try:
                graph.executable.review(tensors, calibration)
                checker.check(graph, tensors)
            except (NeedsEagerError, RuntimeError, TypeError) as error:
                if is_out_of_memory(error):
                    raise
                reason = str(error) if isinstance(error, NeedsEagerError) else f"it has no graph. {cause_of(error)}"
                raise Refusal(reason, recording.dependencies) from error
        graph.description = call_text(example.form) + job.note
        graph.example = tuple(sketch(leaf, recording.has_data_guards) for leaf in example.leaves)
        del checker, example, tensors
        owner.adopt(graph)
        return graph


def call_text(form: Any) -> str:
    args, kwargs, *_ = form.children[0].children
    keywords = (f"{name}={describe(child)}" for name, child in zip(kwargs.keys, kwargs.children, strict=True))
    return ", ".join([*map(describe, args.children), *keywords])


def sketch(leaf: Any, keeps_integers: bool) -> Any:
    """What `status` makes an example from. A guard on data may need the integers."""
    if not isinstance(leaf, Tensor):
        return leaf
    is_kept = keeps_integers and not (leaf.is_floating_point() or leaf.is_complex())
    return leaf.detach().clone() if is_kept else torch.zeros((), dtype=leaf.dtype).expand(leaf.shape)
