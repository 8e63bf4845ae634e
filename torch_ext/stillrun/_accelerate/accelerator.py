"""All that `accelerate` keeps for one model: its entry points, and the weights that their graphs share."""

import gc
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stillrun import _libraries as libraries
from stillrun._accelerate import report
from stillrun._accelerate.checks import FailedInEager
from stillrun._accelerate.entry import Entry
from stillrun._accelerate.freeing import free_packed
from stillrun._accelerate.graph import Graph, Watchers
from stillrun._accelerate.job import Job
from stillrun._accelerate.modes import ModeError, Modes, in_eval_mode
from stillrun._accelerate.translation import named_tensors
from stillrun._support.errors import NeedsEagerError
from stillrun._weights.disk_cache import DiskCache
from stillrun._weights.freed import FREED, SHARED, Freed
from stillrun._weights.quantization import Quantization
from stillrun._weights.record import Record
from stillrun._weights.weight_set import WeightSet


@dataclass(frozen=True)
class Choices:
    """The options of `accelerate`."""

    settings: dict[str, str]
    quantization: Quantization
    strict: bool
    keep_eager: bool
    cache_dir: str | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The pickles of commit a7eb058 have another name for one."""
        vars(self).update({"quantization" if name == "request" else name: value for name, value in state.items()})


class Accelerator:
    """A copy or a pickle of it has the module and the choices, and captures for itself."""

    def __init__(self, root: nn.Module, choices: Choices) -> None:
        tensors = named_tensors(root)
        if any(isinstance(tensor, Freed) for tensor in tensors.values()):
            raise RuntimeError(SHARED)
        choices.quantization.check_patterns(list(tensors.items()))
        self.__setstate__({"root": root, "choices": choices})

    def __getstate__(self) -> dict[str, Any]:
        return {"root": self.root, "choices": self.choices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The module may not be whole yet."""
        self.root: nn.Module = state["root"]
        self.choices: Choices = state["choices"]
        self.tally_lock = threading.Lock()  # So that a call in eager need not wait for a capture.
        self.eager: Counter[tuple[str, str]] = Counter()
        self.start_over()

    def start_over(self) -> None:
        self.weights = WeightSet(self.choices.settings, self.choices.quantization)
        self.weights.before_packing = self.prepare_weights
        self.watchers = Watchers(self.weights.lock)
        self.entries: dict[nn.Module, tuple[Entry, Modes]] = {}
        self.disk_cache: DiskCache | None = None
        self.calibrated: list[Record] = []

    def run(self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answers a call of an entry point, or raises `NeedsEagerError`."""
        entry = self.entry_for(module)
        kwargs = libraries.without_tokenizer(module, kwargs)
        if keyword := libraries.cache_keyword(kwargs):
            from stillrun._accelerate.decoding import run_with_cache  # here, since it imports transformers

            return run_with_cache(entry, forward, args, kwargs, keyword)
        return entry.run(forward, Job((args, kwargs)))

    def entry_for(self, module: nn.Module) -> Entry:
        """Raises if no call of it can run on a graph now."""
        entry, modes = self.entries.get(module) or self.add_entry(module)
        modes.check()
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
            self.refuse_gradients()
        return entry

    def add_entry(self, module: nn.Module) -> tuple[Entry, Modes]:
        return self.entries.setdefault(module, (Entry(module, self), Modes(module)))

    def refuse_gradients(self) -> None:
        """Without eager's weights there can be none, and the results are detached."""
        if self.choices.keep_eager:
            raise ModeError("gradients are on. Call it under torch.no_grad()")

    def require_eager(self, what: str) -> None:
        if not self.choices.keep_eager:
            raise RuntimeError(f"stillrun: {what} {FREED}")

    def prepare_weights(self) -> None:
        """Runs before a weight is packed. The disk cache may have it, or it may need the calibration."""
        if self.choices.cache_dir is not None and not self.disk_cache:
            key = dict(self.root.named_parameters())
            self.disk_cache = DiskCache(self.choices.cache_dir, self.weights, named_tensors(self.root), key)
            self.calibrated = list(self.disk_cache.stored)
        is_calibrated = self.calibrated and not any(record.is_outdated() for record in self.calibrated)
        if self.choices.quantization.calibration and not is_calibrated:
            self.weights.forget_packed()
            self.calibrate()

    def calibrate(self) -> None:
        """The first graph is that of the calibration, and the others take its weights."""
        entry, _ = self.entries.get(self.root) or self.add_entry(self.root)
        forward = self.root.forward
        jobs = [Job(tuple(call)) for call in self.choices.quantization.calibration]
        try:
            with self.weights.lock, in_eval_mode(self.root):
                self.calibrated = entry.calibrate(forward, jobs)
        except (NeedsEagerError, FailedInEager) as error:
            raise ValueError(
                f"stillrun: the calibration must be arguments of {type(self.root).__name__}.forward that can be "
                f"captured, but {error}"
            ) from error

    def adopt(self, graph: Graph) -> None:
        """Takes note of a new graph's weights."""
        build = graph.executable.build
        if build and self.disk_cache:
            self.disk_cache.add(build.model, build.packed.values())
        if build and not self.choices.keep_eager and free_packed(self.root, self.weights):
            self.watchers.forget_stale()
            gc.collect()
            build.model.trim()

    def note_eager(self, module: nn.Module, reason: str) -> bool:
        """Gives whether the reason is new."""
        with self.tally_lock:
            is_new = all(reason != known for _, known in self.eager)
            self.eager[type(module).__name__, reason] += 1
            return is_new

    def status(self) -> report.Status:
        with self.weights.lock, self.tally_lock:
            graphs = [(entry.module, graph) for entry, _ in self.entries.values() for graph in entry.graphs()]
            return report.Status(
                [
                    report.Graph.of(module, graph, build)
                    for module, graph in graphs
                    if (build := graph.executable.build)
                ],
                [report.EagerCalls(*key, calls) for key, calls in self.eager.items()],
            )
