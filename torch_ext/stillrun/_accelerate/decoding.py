"""A call that takes a cache of transformers: a prompt, or a step of generation."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from transformers import cache_utils

from stillrun._accelerate.caches import CacheLayout, KvBuffers, fill, is_filled, kind_of, kv_buffers_of
from stillrun._accelerate.calls import WRONG_LENGTH, ExportWrapper, Kind, NeedsEagerError, put_together, take_apart
from stillrun._support.call import Call


class Shape(NamedTuple):
    """What a graph depends on, besides the kind of its other arguments."""

    keyword: str
    is_step: bool
    layers: tuple[tuple[str, int], ...]  # Empty for a cache that makes plain layers as it needs them.
    crossed: int | None  # The layers that hold the encoder's keys, or None if there is no encoder.


class CachedCall:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], keyword: str) -> None:
        self.args, self.kwargs, self.cache = args, kwargs, kwargs[keyword]
        self.own, self.cross = halves_of(self.cache)
        self.prefix = "" if self.cross is None else "decoder_"
        names = (f"{self.prefix}input_ids", f"{self.prefix}inputs_embeds")
        tokens = next((kwargs[name] for name in names if kwargs.get(name) is not None), None)
        tokens = args[0] if tokens is None and len(args) == 1 and self.cross is None else tokens
        if not isinstance(tokens, Tensor) or tokens.dim() < 2 or not tokens.numel() or len(args) > 1:
            raise NeedsEagerError(f"a call with a cache needs {names[0]}, and its other arguments by keyword")
        self.batch, self.new = tokens.shape[:2]
        # Assisted decoding asks for the logits of a few tokens, and for another number of them each time.
        self.candidates = count if isinstance(count := kwargs.get("logits_to_keep"), int) and count > 1 else 0
        self.is_prompt = self.new > 1 and not self.candidates
        self.crossed = [layer for layer in self.cross.layers if is_filled(layer)] if self.cross is not None else []
        layers = tuple(map(kind_of, self.own.layers))
        if self.own.layer_class_to_replicate is cache_utils.DynamicLayer:
            layers = ()
        self.shape = Shape(keyword, self.new == 1, layers, None if self.cross is None else len(self.crossed))

    def layout(self, forward: Callable[..., Any]) -> CacheLayout:
        """Only a call tells what an empty cache will hold, and one on fake tensors costs nothing."""
        if any(map(is_filled, self.own.layers)):
            return CacheLayout.of(self.own)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
            kind, tensors = take_apart(self.args, self.other_keywords())
            args, kwargs = put_together(kind, map(mode.from_tensor, tensors))
            forward(*args, **kwargs, **{self.shape.keyword: (cache := shallow_copy(self.cache))})
        layout = CacheLayout.of(halves_of(cache)[0])
        if not layout.filled:
            raise NeedsEagerError("it leaves its cache empty")
        return layout

    def other_keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.kwargs.items() if name != self.shape.keyword}

    def take_apart(self, layout: CacheLayout) -> tuple[Kind, list[Tensor], KvBuffers]:
        """The mask is always there and as long as the buffers, so its size tells nothing of the position."""
        kv = kv_buffers_of(self.own, layout)
        if torch.is_grad_enabled() and any(part.requires_grad for part in kv.held_by(self.own)):
            raise NeedsEagerError("its cache requires gradients")
        kv.prepare(self.own, self.batch, self.new)
        kwargs, capacity = self.other_keywords(), kv.buffers[0].shape[3]
        mask = kwargs.pop(name := f"{self.prefix}attention_mask", None)
        if mask is None:
            mask = torch.ones(self.batch, kv.length + self.new, dtype=torch.long)
        elif not isinstance(mask, Tensor) or mask.shape != (self.batch, kv.length + self.new):
            raise NeedsEagerError(f"its {name} is not one row for each sample, as long as the cache and the new tokens")
        mask = F.pad(mask.long(), (0, capacity - mask.shape[1]))
        if self.candidates:
            kwargs["logits_to_keep"] = torch.arange(max(self.new - self.candidates, 0), self.new)
        kind, tensors = take_apart(self.args, dict(sorted((kwargs | {name: mask}).items())))
        crossed = [part for layer in self.crossed for part in (layer.keys, layer.values)]
        return kind, [*tensors, torch.tensor(kv.length), *kv.buffers, *crossed], kv

    def dynamic_shapes(self, tensors: list[Tensor], layout: CacheLayout) -> Any:
        axes = [(1, 3)] * len(layout.forms) + [(0, 2)] * (2 * len(self.crossed))
        every = [tuple(range(tensor.dim())) for tensor in tensors[: -len(axes)]] + axes
        return (tuple(dict.fromkeys(some, torch.export.Dim.AUTO) for some in every),)

    def in_eager(self, forward: Callable[..., Any]) -> Any:
        """What the graph must give. The cache stays as it is."""
        cache = shallow_copy(self.cache)
        return with_cache(
            forward(*self.args, **self.kwargs | {self.shape.keyword: cache}), marker(), lambda x: x is cache
        )

    def finish(self, results: Any, kv: KvBuffers) -> Any:
        result, crossed = results
        kv.advance(self.own, self.new)
        for index in range(len(crossed) // 2):
            if index == len(self.cross.layers):
                self.cross.layers.append(self.cross.layer_class_to_replicate())
            fill(self.cross.layers[index], *crossed[2 * index : 2 * index + 2])
            self.cache.is_updated[index] = True
        return with_cache(result, self.cache, is_marker)


def halves_of(cache: Any) -> tuple[Any, Any]:
    is_pair = type(cache) is cache_utils.EncoderDecoderCache
    halves = [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]
    for half in halves:
        if type(half) is not cache_utils.DynamicCache or half.offloading:
            raise NeedsEagerError(f"its cache is a {type(half).__name__}, and not a plain DynamicCache")
    return halves[0], halves[1] if is_pair else None


def shallow_copy(cache: Any) -> Any:
    """A copy that shares the tensors, which a dynamic cache never writes to."""
    halves = [half for half in halves_of(cache) if half is not None]
    values = [value for half in halves for layer in half.layers for value in vars(layer).values()]
    return copy.deepcopy(cache, {id(value): value for value in values if isinstance(value, Tensor)})


def marker() -> Tensor:
    """Holds the place of the cache among a graph's results."""
    return torch.empty(0, dtype=torch.uint8)


def is_marker(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.uint8 and value.shape == (0,)


def with_cache(result: Any, cache: Any, stands_for_it: Callable[[Any], bool]) -> Any:
    if isinstance(result, tuple):
        return tuple(cache if stands_for_it(value) else value for value in result)
    for name in [name for name, value in result.items() if stands_for_it(value)] if isinstance(result, dict) else ():
        result[name] = cache
    return result


class BufferLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """What the model sees while it is exported: all of the capacity, and a length that is a tensor."""

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor, window: int, places: dict[str, Tensor]) -> None:
        """The layers share `places`, so that the graph finds those once."""
        super().__init__()
        self.keys, self.values, self.length = keys, values, length
        self.is_initialized, self.is_compileable, self.is_sliding = True, True, window > 0
        self.sliding_window, self.added, self.places = window, 0, places

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if (sizes := f"{self.added} {key_states.shape[2]}") not in self.places:
            self.places[sizes] = torch.arange(key_states.shape[2]) + self.get_seq_length()
        places = self.places[sizes]
        self.added += key_states.shape[2]
        return self.keys.index_copy_(2, places, key_states), self.values.index_copy_(2, places, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Tensor:
        return self.length if isinstance(self.added, int) and not self.added else self.length + self.added


class CachedExportWrapper(ExportWrapper):
    """Gives the result with a marker for the cache, and the encoder's keys and values if it has made them."""

    def __init__(self, root: nn.Module, path: str, kind: Kind, shape: Shape, layout: CacheLayout) -> None:
        super().__init__(root, path, kind)
        self.shape, self.layout = shape, layout

    def vet(self, program: torch.export.ExportedProgram) -> None:
        """The capacity may size a tensor, but a model that finds a place by it takes it for the length."""
        from stillrun._fx.builder import example_of
        from stillrun._fx.graph import named_arguments

        inputs = program.graph.find_nodes(op="placeholder")
        capacity = example_of(inputs[-1 - 2 * (self.shape.crossed or 0)]).shape[3]
        symbols = capacity.node.expr.free_symbols if isinstance(capacity, torch.SymInt) else set()
        for node in (node for node in program.graph.nodes if isinstance(example_of(node), Tensor)):
            for name, number in ((name, example_of(x)) for name, x in named_arguments(node).items()):
                if name != "end" and isinstance(number, torch.SymInt) and symbols & number.node.expr.free_symbols:
                    raise NeedsEagerError(WRONG_LENGTH)

    def forward(self, tensors: tuple[Tensor, ...]) -> Any:
        rest = iter(tensors)
        call: Call = put_together(self.kind, rest)
        cache = self.own_cache(rest)
        cross = cache_utils.DynamicCache()
        for keys, values in zip(rest, rest, strict=True):
            cross.layers.append(cache_utils.DynamicLayer())
            fill(cross.layers[-1], keys, values)
        if self.shape.crossed is not None:
            cache = cache_utils.EncoderDecoderCache(cache, cross)
        result = self.root.get_submodule(self.path).forward(*call.args, **call.kwargs, **{self.shape.keyword: cache})
        made = (
            [] if self.shape.crossed else [part.contiguous() for one in cross.layers for part in (one.keys, one.values)]
        )
        return with_cache(result, marker(), lambda value: value is cache), tuple(made)

    def own_cache(self, tensors: Iterator[Tensor]) -> Any:
        length, buffers = next(tensors), [next(tensors) for _ in self.layout.forms]
        parts = (buffers[buffer][row] for buffer, row in self.layout.places)
        cache = cache_utils.DynamicCache()
        places: dict[str, Tensor] = {}
        for kind, window, forms in self.layout.layers:
            empty = getattr(cache_utils, kind)(sliding_window=window)
            cache.layers.append(BufferLayer(next(parts), next(parts), length, window, places) if forms else empty)
        return cache
