"""Records a decoder as a few programs, which between them take every call that a generator makes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillrun import _C
from stillrun import _libraries as libraries
from stillrun._accelerate.checks import FailedInEager
from stillrun._accelerate.entry import Entry
from stillrun._accelerate.freeing import substituting
from stillrun._accelerate.graph import Graph, Watchers
from stillrun._accelerate.job import Job
from stillrun._accelerate.modes import Modes, in_eval_mode
from stillrun._accelerate.proofs import check_capacity, reaches_floats
from stillrun._accelerate.translation import named_tensors
from stillrun._capture.recording import NewState
from stillrun._generate.pooled_call import LENGTH, MASK, POSITIONS, PooledCall
from stillrun._generate.probes import Prober
from stillrun._generate.spec import Spec, context_of, defaults_of
from stillrun._model import Model
from stillrun._support.errors import GuardError, NeedsEagerError
from stillrun._weights.freed import FREED, Freed
from stillrun._weights.quantization import Quantization, report_error
from stillrun._weights.record import Record
from stillrun._weights.weight_set import WeightSet

# The sizes of chunks: for a model whose graph holds for any size, and for one that needs a graph for each.
ANY_CHUNKS, FIXED_CHUNKS = (256, 128, 64, 48, 32, *range(16, 1, -1)), (32, 8)

MOST_PROGRAMS = 16

# Two long pasts, each with a capacity of its own. What is recorded for the first must hold for the second.
LONG_PASTS = (4500, 1500)

# A plan of a language model takes a megabyte or two.
PLANS = {"max_plans": "48"}


@dataclass(frozen=True)
class Shape:
    """Of a call."""

    pasts: tuple[int, ...]  # the tokens that each row has read
    count: int = 1  # those that each reads now
    last_position: int | None = None


class FrozenWeights(WeightSet):
    """Takes each weight as it is now, since a generator does not follow its module."""

    def records_of(self, tensors: Sequence[Tensor]) -> list[Record | None]:
        return list(map(self.record_of, tensors))


class Recorder:
    """It owns the entry that does the recording."""

    def __init__(self, root: Any, weights: WeightSet, call: PooledCall, spec: Spec) -> None:
        self.root, self.weights, self.call, self.spec = root, weights, call, spec
        self.watchers = Watchers(weights.lock)
        self.graphs: list[Graph] = []  # They keep the packed weights for the next one.
        self.models: list[Model] = []
        self.random = torch.Generator().manual_seed(0)

    def adopt(self, graph: Graph) -> None:
        build, weights = graph.executable.build, graph.weights() or []
        written = {id(weights[i]) for i in graph.recording.shared}
        if names := [name for name, x in self.root.named_buffers(remove_duplicate=False) if id(x) in written]:
            raise NewState((path, own) for path, _, own in (name.rpartition(".") for name in names))
        if not build or build.in_place or graph.recording.edits:
            raise NeedsEagerError("it writes to its own weights")
        self.graphs.append(graph)
        self.models.append(build.model)

    def refuse_gradients(self) -> None:
        """There are none."""

    def arguments(self, shape: Shape) -> tuple[Tensor, ...]:
        rows, spec = len(shape.pasts), replace(self.spec, chunks=[max(shape.count, 2)])
        tokens = torch.randint(min(spec.vocabulary, 2000), [rows * shape.count], generator=self.random)
        cache = _C.KvCache.of(str(spec), rows, max(shape.pasts) + shape.count)
        arguments = cache.arguments(range(rows), shape.pasts, tokens.tolist())
        if shape.last_position is not None:
            arguments[POSITIONS][-1, -1] = shape.last_position
        return tuple(arguments)

    def run(self, arguments: Sequence[Tensor]) -> Tensor | None:
        """Gives the logits, if a program takes the call."""
        for model in self.models:
            with suppress(GuardError):
                return torch.as_tensor(model(tuple(arguments))[0])
        return None

    def covers(self, shape: Shape) -> bool:
        return self.run(self.arguments(shape)) is not None

    def cover(self, *shapes: Shape) -> None:
        for shape in shapes:
            if max(shape.pasts) + shape.count < self.spec.context and not self.covers(shape):
                self.record(shape)

    def record(self, shape: Shape) -> None:
        if len(self.models) == MOST_PROGRAMS:
            raise NeedsEagerError(f"it takes over {MOST_PROGRAMS} paths, which depend on its sizes or its data")
        arguments = self.arguments(shape)
        job = Job(
            (arguments, {}), self.call, scratch=self.call.pools_among(arguments)[0], is_real=False, settings=PLANS
        )
        job.vet = lambda recording: check_capacity(recording.module.graph, arguments[MASK].shape[1])
        try:
            Entry(self.root, self).capture(self.root.forward, job)
        except NewState as found:
            if set(found.places) <= set(self.call.scratch):
                raise NeedsEagerError(f"it keeps state in '{found.places[0][1]}'") from None
            self.call.scratch += found.places
            return self.record(shape)
        if not self.covers(shape):
            raise NeedsEagerError("its path depends on its tokens")

    def pasts(self) -> Iterator[int]:
        """The lengths at which a model may take another path: none, a few, a larger capacity, and a full window."""
        yield from (5, 0, 1, 300)
        yield from {form.window + more for form in self.spec.layout.forms if form.window for more in (-1, 3)}

    def cover_long(self, shape_for: Callable[[int], Shape]) -> None:
        first, second = (shape_for(min(past, max(self.spec.horizon - 64, 0))) for past in LONG_PASTS)
        self.cover(first)
        if second != first and not self.covers(second):
            raise NeedsEagerError("it needs a graph for each capacity of its cache")

    def cover_steps(self) -> None:
        """The length that a model is told is the longest row's. One that computes with it must run rows apart."""
        self.record(Shape((min(5, self.spec.context - 1),)))
        graph = self.graphs[0].recording.module.graph
        if reaches_floats(graph, [graph.find_nodes(op="placeholder")[LENGTH]]):
            self.spec = replace(self.spec, batches=False)
        for past in self.pasts():
            self.cover(Shape((past,)), *[Shape((past // 2, past, 0))] * self.spec.batches)
        self.cover_long(lambda past: Shape((past,)))
        if self.spec.batches:
            self.cover_long(lambda past: Shape((3, past)))

    def cover_chunks(self) -> Sequence[int]:
        """Gives their sizes."""
        self.cover(Shape((5,), 13))
        is_general = all(self.covers(Shape((5,), size)) for size in (2, 16, 128) if size + 5 < self.spec.horizon)
        for size in (13, 2) if is_general else FIXED_CHUNKS:
            self.cover(*(Shape((past,), size) for past in self.pasts()))
            self.cover_long(partial(lambda count, past: Shape((past,), count), size))
        return ANY_CHUNKS if is_general else FIXED_CHUNKS

    def cover_far(self) -> None:
        """Beyond the horizon, the last token of each chunk shows the model how long the prompt is."""
        for position in {self.spec.horizon, self.spec.context - 1}:
            self.cover(*(Shape((past,), count, position) for past in self.pasts() for count in (1, 13)))

    def finish(self, takes_chunks: bool) -> _C.Decoder:
        self.cover_steps()
        steps = len(self.models)
        try:
            self.spec = replace(self.spec, chunks=self.cover_chunks() if takes_chunks else ())
        except (NeedsEagerError, FailedInEager):  # It reads its prompts a token at a time.
            del self.models[steps:]
        if self.spec.horizon < self.spec.context:
            if self.spec.chunks == ANY_CHUNKS and not self.spec.states:
                self.cover_far()
            else:
                self.spec = replace(self.spec, context=self.spec.horizon)
        for model in self.models:
            model.trim()
        return _C.Decoder.of([model._engine for model in self.models], {"generator": str(self.spec)})


def record_decoder(model: Any, settings: dict[str, str], quantization: Quantization) -> _C.Decoder:
    name = type(model).__name__
    if not libraries.comes_from(model, "transformers", "GenerationMixin") or libraries.is_encoder_decoder(model):
        raise TypeError(
            f"stillrun: a generator takes a decoder of transformers, as AutoModelForCausalLM gives, but got {name}"
            + ". Call its merge_and_unload() first" * libraries.comes_from(model, "peft")
        )
    tensors = named_tensors(model)
    if any(isinstance(tensor, Freed) for tensor in tensors.values()):
        raise RuntimeError(f"stillrun: a generator {FREED}")
    if settings.get("debug") == "True":
        raise ValueError("stillrun: a generator has no debug mode")
    quantization.check_patterns(list(tensors.items()))
    weights = FrozenWeights(settings, quantization)
    try:
        with in_eval_mode(model), substituting(weights):
            Modes(model).check()
            call = PooledCall(
                model, quantization.precision != "float32" and model.config._attn_implementation == "sdpa"
            )
            context = context_of(model)
            spec = Spec(call.vocabulary, context, context, call.layout, call.state_tensors(), defaults_of(model))
            prober = Prober(call, model.forward, spec)
            spec, takes_chunks = prober.findings()
            recorder = Recorder(model, weights, call, spec)
            decoder = recorder.finish(takes_chunks)
            difference = prober.difference(recorder.run, quantization.precision)
            if quantization.precision != "float32":
                report_error(recorder.models[0], quantization, difference.error)
            elif not difference.is_tolerable:
                raise NeedsEagerError(f"its programs differ from eager. {difference}")
            return decoder
    except (NeedsEagerError, FailedInEager) as error:
        raise ValueError(f"stillrun: cannot make a generator of {name}: {error}") from error
