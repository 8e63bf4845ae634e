"""Keeps the keys and values of a cache of transformers in buffers of fixed capacity, which a graph writes in place.

The caller's cache stays the library's own, and its layers hold views of the filled part. So beams, cropping, pickling
and eager calls all work on it as before. Whatever replaces those views is copied in at the next call.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stillrun._accelerate.calls import NeedsEagerError
from stillrun._libraries.cache_formats import LAYERS

LEAST_CAPACITY = 256

# Of keys or values: the dtype's name, the heads and the depth.
Form = tuple[str, int, int]


class Layer(NamedTuple):
    kind: str
    window: int
    forms: tuple[Form, ...]  # of its keys and values, or none if it stays empty


class CacheLayout:
    """What a filled cache holds. All of one form lies in one buffer, over [part, batch, head, position, depth]."""

    def __init__(self, layers: Any) -> None:
        self.layers = [Layer(kind, window, tuple(map(tuple, forms))) for kind, window, forms in layers]
        every = [form for layer in self.layers for form in layer.forms]
        self.forms = list(dict.fromkeys(every))
        self.counts = [every.count(form) for form in self.forms]
        self.places = [(self.forms.index(form), every[:i].count(form)) for i, form in enumerate(every)]
        self.filled = [index for index, layer in enumerate(self.layers) if layer.forms]

    @staticmethod
    def of(cache: Any) -> "CacheLayout":
        def forms(layer: Any) -> list[Form]:
            parts = (layer.keys, layer.values) if is_filled(layer) else ()
            if any(part.dim() != 4 for part in parts):
                raise NeedsEagerError("the keys of its cache do not have four dimensions")
            return [(str(part.dtype).removeprefix("torch."), part.shape[1], part.shape[3]) for part in parts]

        return CacheLayout([(*kind_of(layer), forms(layer)) for layer in cache.layers])

    def parts(self, buffers: Any) -> list[Tensor]:
        """The keys and the values of each filled layer in turn."""
        rows = [buffer.unbind(0) for buffer in buffers]
        return [rows[buffer][row] for buffer, row in self.places]


def kind_of(layer: Any) -> tuple[str, int]:
    if type(layer).__name__ not in LAYERS:
        raise NeedsEagerError(f"its cache has a {type(layer).__name__}")
    return type(layer).__name__, getattr(layer, "sliding_window", 0)


def is_filled(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.dim() > 1


class KvBuffers:
    """The buffers of one cache."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.buffers: list[Tensor] = []
        self.views: list[Tensor] = []
        self.length = 0

    def prepare(self, cache: Any, batch: int, new: int) -> None:
        """Makes the buffers hold what the cache does, with space for so many more positions."""
        held = self.held_by(cache)
        is_current = len(held) == len(self.views) > 0 and all(a is b for a, b in zip(held, self.views, strict=True))
        if not is_current:
            lengths = {cache.layers[index].get_seq_length() for index in self.layout.filled} if held else {0}
            if len(lengths) > 1 or (held and len(held) != len(self.layout.places)):
                raise NeedsEagerError("the layers of its cache differ in length")
            self.length, self.views = lengths.pop(), []
        if self.length and held[0].shape[0] != batch:
            raise NeedsEagerError("its cache is for another batch")
        # A full buffer would let a graph take the queries and the keys to be equally many.
        capacity = max(LEAST_CAPACITY, 1 << (self.length + new).bit_length())
        fits = bool(self.buffers) and self.buffers[0].shape[1] == batch and self.buffers[0].shape[3] >= capacity
        if is_current and fits:
            return
        with torch.inference_mode(False), torch.no_grad():
            if not (fits and self.is_private(held)):
                self.buffers = [
                    torch.zeros(count, batch, heads, capacity, depth, dtype=getattr(torch, dtype))
                    for count, (dtype, heads, depth) in zip(self.layout.counts, self.layout.forms, strict=True)
                ]
            for part, old in zip(self.layout.parts(self.buffers), held if self.length else (), strict=False):
                part[:, :, self.length - old.shape[2] : self.length] = old

    def held_by(self, cache: Any) -> list[Tensor]:
        return [part for layer in cache.layers if is_filled(layer) for part in (layer.keys, layer.values)]

    def is_private(self, held: list[Tensor]) -> bool:
        """Whether nobody still has a view that writing over the buffers would change."""
        storages = [buffer.untyped_storage() for buffer in self.buffers]
        own = sum(part.untyped_storage() is storage for part in held for storage in storages)
        return sum(torch._C._storage_Use_Count(storage._cdata) - 2 for storage in storages) == own

    def advance(self, cache: Any, new: int) -> None:
        """After a graph has written so many positions."""
        before, self.length = self.length, self.length + new
        with torch._C._AutoDispatchBelowADInplaceOrView():  # Autograd's record of a view costs more than the view.
            self.views = self.layout.parts([buffer.narrow(3, 0, self.length) for buffer in self.buffers])
        while len(cache.layers) < len(self.layout.layers):
            cache.layers.append(cache.layer_class_to_replicate())
        for place, index in enumerate(self.layout.filled):
            layer, pair = cache.layers[index], slice(2 * place, 2 * place + 2)
            if window := self.layout.layers[index].window:
                recorded = new + (layer.keys.shape[2] if before else 0)
                count = recorded if getattr(layer, "record_past", False) else min(window - 1, self.length)
                self.views[pair] = [view.narrow(2, self.length - count, count) for view in self.views[pair]]
                layer.cumulative_length = self.length
            fill(layer, *self.views[pair])


def fill(layer: Any, keys: Tensor, values: Tensor) -> None:
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values


buffers_by_cache: "weakref.WeakKeyDictionary[Any, KvBuffers]" = weakref.WeakKeyDictionary()


def kv_buffers_of(cache: Any, layout: CacheLayout) -> KvBuffers:
    kv = buffers_by_cache.get(cache)
    if kv is None or kv.layout is not layout:
        kv = buffers_by_cache[cache] = KvBuffers(layout)
    return kv
