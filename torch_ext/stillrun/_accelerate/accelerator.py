"""Finds the graph for each call of an accelerated model, and captures one where there is none."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stillrun import _libraries as libraries
from stillrun._accelerate.caches import CacheLayout
from stillrun._accelerate.calls import ExportWrapper, Name, NeedsEagerError, describe, take_apart
from stillrun._accelerate.disk_cache import DiskCache
from stillrun._accelerate.graphs import capture, plain_copy, tidy_after
from stillrun._accelerate.modes import Modes
from stillrun._accelerate.report import EagerCalls, Graph, Status
from stillrun._accelerate.weights import Weights
from stillrun._model import Model
from stillrun._support.messages import cause_of
from stillrun._weights import Quantization

# Each takes seconds to capture, so a number or a size that keeps changing must not go on making more.
MOST_GRAPHS = 24

# A prompt seldom has the length of an earlier one, and each plan takes memory.
PROMPT_PLANS = 4

CACHE_KEYWORDS = ("cache", "past_key_values")

# In the message of every guard that `_fx` writes.
GUARD = "but the model was exported for"


@dataclass(frozen=True)
class Choices:
    settings: dict[str, str]
    quantization: Quantization
    strict: bool
    keep_eager: bool
    cache_dir: str | None


class Accelerator:
    """A copy or a pickle of it has the module and the choices, and captures for itself."""

    def __init__(self, root: nn.Module, choices: Choices) -> None:
        self.__setstate__({"root": root, "choices": choices, "paths": libraries.entry_paths(root)})
        self.start_over()

    def __getstate__(self) -> dict[str, Any]:
        return {"root": self.root, "choices": self.choices, "paths": self.paths}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The module may not be whole yet."""
        self.root: nn.Module = state["root"]
        self.choices: Choices = state["choices"]
        self.paths: list[str] = state["paths"]
        self.lock = threading.RLock()
        self.tally_lock = threading.Lock()  # So that a call in eager need not wait for a capture.
        self.eager: Counter[Name] = Counter()
        self.modes: Modes | None = None
        self._weights: Weights | None = None

    @property
    def weights(self) -> Weights:
        with self.lock:
            return self._weights or self.start_over()

    def start_over(self) -> Weights:
        with self.lock:
            self.graphs: dict[Name, list[Graph]] = defaultdict(list)
            self.names: dict[Hashable, Name] = {}
            self.failures: dict[Name, str] = {}
            self.cache_layouts: dict[Name, CacheLayout] = {}
            self.disk_cache: DiskCache | None = None
            self.modes = None
            self._weights = Weights(self.root, self.choices.keep_eager, self.choices.quantization.keep_float)
            return self._weights

    def run(self, path: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.check_module()
        keyword = next(
            (name for name in CACHE_KEYWORDS if libraries.comes_from(kwargs.get(name), "transformers")), None
        )
        if keyword:
            return self.run_with_cache(path, forward, args, kwargs, keyword)
        kind, tensors = take_apart(args, kwargs)

        def make() -> Model:
            return capture(
                ExportWrapper(plain_copy(self.root), path, kind), [tensors], self.weights, self.choices.settings
            )

        return self.call(self.name_of(path, kind), tensors, make)

    def run_with_cache(
        self, path: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], keyword: str
    ) -> Any:
        from stillrun._accelerate.decoding import CachedCall, CachedExportWrapper

        call = CachedCall(args, kwargs, keyword)
        layers = self.name_of(path, (), call.shape.layers)
        if layers not in self.cache_layouts:
            with self.lock:
                self.open_disk_cache()
                if layers not in self.cache_layouts:
                    self.cache_layouts[layers] = self.attempt(
                        layers, lambda: call.layout(plain_copy(self.root).get_submodule(path).forward)
                    )
        layout = self.cache_layouts[layers]
        kind, tensors, kv = call.take_apart(layout)

        def make() -> Model:
            root = plain_copy(self.root)
            wrapper = CachedExportWrapper(root, path, kind, call.shape, layout)
            shapes = call.dynamic_shapes(tensors, layout)
            expected = torch.no_grad()(lambda: call.in_eager(root.get_submodule(path).forward))
            settings = ({"max_plans": str(PROMPT_PLANS)} if call.is_prompt else {}) | self.choices.settings
            return capture(wrapper, [tensors], self.weights, settings, shapes, expected)

        return call.finish(self.call(self.name_of(path, kind, call.shape), tensors, make), kv)

    def check_module(self) -> None:
        """Starting over is cheap: nothing is captured until a call can use it."""
        if (self._weights or self.weights).have_changed():
            with self.lock:
                if self.weights.have_changed():
                    if self.weights.some_are_freed:
                        self.weights.require_eager("the module has changed, and capturing it again")
                    self.start_over()
        if not (modes := self.modes) or not modes.are_current():
            modes = self.modes = Modes(self.root)
        if modes.obstacle or torch.is_autocast_enabled("cpu"):
            raise NeedsEagerError(modes.obstacle or "it is under autocast")

    def name_of(self, path: str, kind: Any, extra: Any = None) -> Name:
        if (name := self.names.get(key := (path, kind, extra))) is None:
            name = path, describe(kind) + ("" if extra is None else f"; {extra}")
            if len(self.names) < 100 * MOST_GRAPHS:
                self.names[key] = name
        return name

    def call(self, name: Name, tensors: list[Tensor], make: Callable[[], Model]) -> Any:
        """A graph that refuses the sizes has not run."""
        needs_gradients = torch.is_grad_enabled() and self.choices.keep_eager
        if needs_gradients and any(x.requires_grad for group in (tensors, self.root.parameters()) for x in group):
            raise NeedsEagerError("gradients are on. Call it under torch.no_grad()")
        tried: list[Graph] = []
        while True:
            graphs = self.graphs.get(name, ())
            graph = next((graph for graph in graphs if graph not in tried), None)
            if graph is None:
                with self.lock:
                    self.open_disk_cache()
                    self.calibrate()
                    if len(self.graphs[name]) <= len(tried):  # Otherwise another thread, or the disk cache, had one.
                        return self.add(name, tensors, make).model(tuple(tensors))
                continue
            try:
                result = graph.model(tuple(tensors))
            except ValueError as error:
                if GUARD not in str(error):
                    raise
                tried.append(graph)
                continue
            if tried:
                with self.lock:
                    self.graphs[name] = sorted(self.graphs[name], key=lambda other: other is not graph)
            return result

    def attempt(self, name: Name, work: Callable[[], Any]) -> Any:
        if name in self.failures:
            raise NeedsEagerError(self.failures[name])
        try:
            with torch.inference_mode(False), torch.no_grad():
                return work()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = error.__cause__ if "cannot capture" in str(error) and error.__cause__ else error
            reason = cause.reason if isinstance(cause, NeedsEagerError) else f"it does not export. {cause_of(cause)}"
            raise NeedsEagerError(reason, name) from error

    def add(self, name: Name, tensors: list[Tensor], make: Callable[[], Model]) -> Graph:
        if sum(map(len, self.graphs.values())) >= MOST_GRAPHS:
            raise NeedsEagerError(f"it has {MOST_GRAPHS} graphs already, one for each constant argument or fixed size")
        model = self.attempt(name, make)
        graph = self.keep(name, model, [(str(x.dtype).removeprefix("torch."), list(x.shape)) for x in tensors])
        self.save_to_disk_cache()
        tidy_after(model)
        return graph

    def keep(self, name: Name, model: Model, examples: Any) -> Graph:
        graph = Graph(self.class_at(name[0]), name[1], model, examples)
        self.graphs[name] = [graph, *self.graphs[name]]
        self.weights.adopt(model)
        return graph

    def save_to_disk_cache(self) -> None:
        if not self.disk_cache:
            return
        cache_layouts = [(name, layout.layers) for name, layout in self.cache_layouts.items()]
        entries = [
            ({"name": name, "examples": graph._examples, "cache_layouts": cache_layouts}, graph.model)
            for name, graphs in self.graphs.items()
            for graph in graphs
        ]
        self.disk_cache.save(entries)

    def open_disk_cache(self) -> None:
        if self.choices.cache_dir is None or self.disk_cache:
            return
        quantization = self.choices.quantization
        options = sorted(self.choices.settings.items()), quantization.keep_float, quantization.calibration
        self.disk_cache = DiskCache(self.choices.cache_dir, self.root, options)
        for label, model in self.disk_cache.load():
            self.cache_layouts |= {tuple(name): CacheLayout(layers) for name, layers in label["cache_layouts"]}
            self.keep(tuple(label["name"]), model, label["examples"])

    def calibrate(self) -> None:
        """The first graph is that of the calibration, and the others take its weights."""
        if not self.choices.quantization.calibration:
            return
        self.open_disk_cache()
        if any(self.graphs.values()):
            return
        try:
            kinds, examples = zip(*(take_apart(*call) for call in self.choices.quantization.calibration), strict=True)
            if len(set(kinds)) > 1:
                raise NeedsEagerError("its sets differ in their arguments")
            wrapper = ExportWrapper(plain_copy(self.root).eval(), "", kinds[0])
            settings, name = self.choices.settings, self.name_of("", kinds[0])
            self.add(name, examples[0], lambda: capture(wrapper, examples, self.weights, settings, calibrates=True))
        except NeedsEagerError as error:
            what = f"the calibration must be arguments of {type(self.root).__name__}.forward that can be captured"
            raise ValueError(f"stillrun: {what}, but {error.reason}") from error

    def note_eager(self, path: str, reason: str, failed: Name | None) -> bool:
        """Gives whether the reason is new. No later call of the kind that has `failed` tries to capture."""
        with self.tally_lock:
            if failed:
                self.failures[failed] = reason
            is_new = all(reason != known for _, known in self.eager)
            self.eager[path, reason] += 1
            return is_new

    def status(self) -> Status:
        with self.lock, self.tally_lock:
            graphs = [graph for graphs in self.graphs.values() for graph in graphs] if self._weights else []
            return Status(graphs, [EagerCalls(self.class_at(path), why, n) for (path, why), n in self.eager.items()])

    def class_at(self, path: str) -> str:
        return type(self.root.get_submodule(path)).__name__
