"""Keeps the keys and values of a cache of transformers in buffers of fixed capacity, which a graph writes in place.

The caller's cache stays the library's own, and its layers hold views of the filled part. So beams, cropping, pickling
and eager calls all work on it as before. Whatever replaces those views is copied in at the next call.
"""

import operator
import weakref
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from stillrun import _C
from stillrun._accelerate.modes import ModeError
from stillrun._compat.cache_pickles import pickle_views_alone
from stillrun._compat.transformers_releases import start_layer
from stillrun._support.errors import NeedsEagerError

# A capacity is a power of two and a little, so that it is no size of a model, and a graph's uses of it can be found.
LEAST_CAPACITY, SURPLUS = 256, 16

# The references to a view that nobody else holds: its layer's, that of its buffers, and that of the list of the call.
HOLDERS = 3

# The kinds of layer that are known. Each has keys, a recurrent or convolutional state, both or neither.
KINDS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)


class Form(NamedTuple):
    """Of a layer's keys, or of its values."""

    dtype: torch.dtype
    heads: int
    depth: int
    window: int  # or 0

    @staticmethod
    def of(part: Tensor, window: int) -> "Form":
        if part.dim() != 4:
            raise NeedsEagerError("the keys of its cache do not have four dimensions")
        return Form(part.dtype, part.shape[1], part.shape[3], window)


class Layer(NamedTuple):
    kind: type
    window: int
    forms: tuple[Form, ...]  # of its keys and values, or none if it holds none


class CacheLayout:
    """What a filled cache holds. All of one form lies in one buffer, over [part, batch, head, position, depth]."""

    def __init__(self, layers: tuple[Layer, ...]) -> None:
        self.layers = layers
        every = [form for layer in layers for form in layer.forms]
        self.forms = list(dict.fromkeys(every))
        self.counts = [every.count(form) for form in self.forms]
        self.places = [(self.forms.index(form), every[:i].count(form)) for i, form in enumerate(every)]
        self.filled = [index for index, layer in enumerate(layers) if layer.forms]
        self.recurrent = [index for index, layer in enumerate(layers) if hasattr(layer.kind, "update_conv_state")]
        self.has_windows = any(form.window for form in self.forms)

    @staticmethod
    def of(cache: Any) -> "CacheLayout":
        def describe(layer: Any) -> Layer:
            kind, window = kind_of(layer)
            return Layer(
                kind, window, tuple(Form.of(x, window) for x in (layer.keys, layer.values)) if is_filled(layer) else ()
            )

        return layout_of(tuple(map(describe, cache.layers)))

    def in_halves(self) -> "CacheLayout":
        """With bfloat16 for float32. It has the same range, so nothing overflows."""

        def narrowed(form: Form) -> Form:
            return form._replace(dtype=torch.bfloat16) if form.dtype == torch.float32 else form

        return layout_of(tuple(layer._replace(forms=tuple(map(narrowed, layer.forms))) for layer in self.layers))

    def parts(self, buffers: Any) -> list[Tensor]:
        """The keys and the values of each filled layer in turn."""
        rows = [buffer.unbind(0) for buffer in buffers]
        return [rows[buffer][row] for buffer, row in self.places]


layout_of = cache(CacheLayout)  # Equal layouts are one object.


def kind_of(layer: Any) -> tuple[type, int]:
    if type(layer).__name__ not in KINDS or type(layer).__module__ != cache_utils.__name__:
        raise NeedsEagerError(f"its cache has a {type(layer).__name__}")
    return type(layer), getattr(layer, "sliding_window", 0)


def halves_of(cache: Any) -> tuple[Any, Any]:
    """Its own keys, and those of an encoder or None."""
    is_pair = type(cache) is cache_utils.EncoderDecoderCache
    halves = [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]
    for half in halves:
        if type(half) is not cache_utils.DynamicCache or half.offloading:
            raise ModeError(f"its cache is a {type(half).__name__}, and not a plain DynamicCache")
    return halves[0], halves[1] if is_pair else None


def is_filled(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.dim() > 1


def held_by(cache: Any) -> list[Tensor]:
    return [part for layer in cache.layers if is_filled(layer) for part in (layer.keys, layer.values)]


class KvBuffers:
    """The buffers of one cache."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.buffers: list[Tensor] = []
        self.views: list[Tensor] = []
        self.length = self.capacity = 0
        self.common: Tensor | None = None  # For each two rows, how many positions are known to be the same in both.

    def are_viewed_by(self, held: list[Tensor]) -> bool:
        return len(held) == len(self.views) > 0 and all(map(operator.is_, held, self.views))

    def prepare(self, cache: Any, held: list[Tensor], batch: int, room: int) -> None:
        """Makes the buffers hold what the cache does, with room for so many more positions."""
        is_current = self.are_viewed_by(held)
        if not is_current:
            lengths = {cache.layers[index].get_seq_length() for index in self.layout.filled} if held else {0}
            if len(lengths) > 1:
                raise NeedsEagerError("the layers of its cache differ in length")
            self.length, self.views, self.common = lengths.pop(), [], None
        if self.length and held[0].shape[0] != batch:
            raise NeedsEagerError("its cache is for another batch")
        # A full buffer would let a graph take the queries and the keys to be equally many.
        capacity = max(LEAST_CAPACITY, 1 << max(self.length + room - SURPLUS, 0).bit_length()) + SURPLUS
        fits = self.capacity >= capacity and self.buffers[0].shape[1] == batch
        if is_current and fits:
            return
        self.views = []
        with torch.inference_mode(False), torch.no_grad():
            if not (fits and self.is_private(held) and self.are_in_place(held)):
                self.capacity = capacity
                self.buffers = [
                    torch.zeros(count, batch, form.heads, capacity, form.depth, dtype=form.dtype)
                    for count, form in zip(self.layout.counts, self.layout.forms, strict=True)
                ]
            for part, old in zip(self.layout.parts(self.buffers), held if self.length else (), strict=False):
                part[:, :, self.length - old.shape[2] : self.length] = old

    def is_private(self, held: list[Tensor]) -> bool:
        """Whether nobody still has a view that writing over the buffers would change."""
        storages = [buffer.untyped_storage() for buffer in self.buffers]
        own = sum(part.untyped_storage() is storage for part in held for storage in storages)
        return sum(torch._C._storage_Use_Count(storage._cdata) - 2 for storage in storages) == own

    def are_in_place(self, held: list[Tensor]) -> bool:
        """Whether those that view the buffers view their own part, so that no copy overwrites the source of another."""
        storages = [buffer.untyped_storage() for buffer in self.buffers]
        return all(
            old.is_set_to(part[:, :, self.length - old.shape[2] : self.length])
            for part, old in zip(self.layout.parts(self.buffers), held, strict=False)
            if any(old.untyped_storage() is storage for storage in storages)
        )

    def reorder(self, held: list[Tensor], order: Tensor) -> bool:
        """Gives row `i` what row `order[i]` has, in place. Beams share a past, so little moves. False if it cannot."""
        rows = len(order)
        if self.layout.recurrent or not (self.are_viewed_by(held) and len(held[0]) == rows and self.is_private(held)):
            return False
        if not _C.are_unshared(held, HOLDERS):
            return False
        common = torch.zeros(rows, rows, dtype=torch.long) if self.common is None else self.common
        common = common.clone().fill_diagonal_(self.length)
        start = int(common[torch.arange(rows), order].min())
        for buffer in self.buffers:
            recent = buffer[:, :, :, start : self.length]
            recent.copy_(recent.index_select(1, order))
        self.common = common[order][:, order]
        return True

    def visible(self, new: int) -> tuple[list[Tensor], list[Tensor | None]]:
        """What a call of so many tokens may see of each buffer, and for a window the position where that starts.

        A sliding window has dropped the earlier keys, whatever the model's mask says.
        """
        if not self.layout.has_windows:
            return self.buffers, [None] * len(self.buffers)
        starts = [max(self.length - form.window + 1, 0) if form.window else 0 for form in self.layout.forms]
        ends = [
            start + form.window - 1 + new if form.window and start else self.capacity
            for start, form in zip(starts, self.layout.forms, strict=True)
        ]
        views = [x[:, :, :, start:end] for x, start, end in zip(self.buffers, starts, ends, strict=True)]
        return views, [_C.number(x) if form.window else None for x, form in zip(starts, self.layout.forms, strict=True)]

    def advance(self, cache: Any, new: int) -> None:
        """After a graph has written so many positions."""
        before, self.length = self.length, self.length + new
        if self.views and not self.layout.has_windows and _C.are_unshared(self.views, HOLDERS):
            return _C.lengthen(self.views, 2, self.length)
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
            if not layer.is_initialized:
                start_layer(layer, *self.views[pair])
            layer.keys, layer.values = self.views[pair]


buffers_by_cache: "weakref.WeakKeyDictionary[Any, KvBuffers]" = weakref.WeakKeyDictionary()

pickle_views_alone(cache_utils.DynamicLayer)
