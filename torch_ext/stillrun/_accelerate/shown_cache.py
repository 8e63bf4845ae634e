"""The cache that a model sees while it is recorded: all of each buffer's capacity, and a length that may vary.

The model's own code makes a mask from that length, and attention skips what the mask hides.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from stillrun._accelerate.caches import CacheLayout, Form
from stillrun._capture.numbers import value_of
from stillrun._capture.recording import Restart
from stillrun._compat.recording import masks_known_to_be_whole
from stillrun._compat.transformers_releases import KeysOfFixedWidth
from stillrun._support.errors import NeedsEagerError

# Holds the place of the cache in a graph's result.
MARKER = ...

NO_START = 0  # Of a buffer that has no window.

# What a layer keeps for its keys. The rest is its recurrent or convolutional state.
FOR_KEYS = ("keys", "values", "is_initialized", "sliding_window", "cumulative_length", "_sliding_window_tensor")


class OtherLayout(Restart):
    """The model's keys no longer have the form that they had."""


class BufferedKeys(KeysOfFixedWidth):
    """Mixed into a kind of layer, it writes each key to its position in a buffer."""

    is_compileable = True  # So the library never leaves the mask out.
    rounds = False  # float32 to bfloat16
    is_padding: Tensor | None = None  # for each new token, if the keys of those are to be zeros
    rows: Tensor | None = None  # If the buffers have a pool's windows in place of the batch: that of each row.

    @property
    def is_initialized(self) -> bool:
        return self.length > 0

    @is_initialized.setter
    def is_initialized(self, _: bool) -> None:
        pass

    def show(self, parts: Sequence[Tensor], length: int, start: int, places: dict[Any, Tensor]) -> None:
        """The buffers begin at position `start`. The layers share `places`, so that the graph finds those once."""
        self.keys, self.values = self.buffers = parts
        self.length, self.start, self.places, self.updates = length, start, places, 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.is_padding is not None:
            key_states, value_states = (
                x.masked_fill(self.is_padding[:, None, :, None], 0) for x in (key_states, value_states)
            )
        given = key_states.dtype, value_states.dtype
        if self.rounds:
            key_states, value_states = (
                x.bfloat16() if x.dtype == torch.float32 else x for x in (key_states, value_states)
            )
        for new, buffer in zip((key_states, value_states), self.buffers, strict=True):
            if list(map(value_of, Form.of(new, 0))) != list(map(value_of, Form.of(buffer, 0))):
                raise OtherLayout
        if (key := id(self.start)) not in self.places:
            places = torch.arange(key_states.shape[2]) + (
                self.length if self.start is NO_START else self.length - self.start
            )
            self.places[key] = places if self.rows is None else self.rows[:, None] + places
        self.length, self.updates = self.length + key_states.shape[2], self.updates + 1
        keys, values = self.store(self.places[key], key_states, value_states)
        return (keys.to(given[0]), values.to(given[1])) if self.rounds else (keys, values)

    def store(self, places: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Gives all that the batch has."""
        if self.rows is None:
            return self.keys.index_copy_(2, places, keys), self.values.index_copy_(2, places, values)
        self.keys[:, :, 0][places] = keys.transpose(1, 2)
        self.values[:, :, 0][places] = values.transpose(1, 2)
        return self.keys[self.rows], self.values[self.rows]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], self.start

    def get_seq_length(self) -> int:
        return self.length

    def check(self) -> None:
        if self.updates != 1 or self.keys is not self.buffers[0] or self.values is not self.buffers[1]:
            raise NeedsEagerError("it does more to its cache than add to it")


@cache
def buffered(kind: type) -> Any:
    return type(kind.__name__, (BufferedKeys, kind), {"_layer_type": None})


def recurrent_state(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in FOR_KEYS}


class BufferedCall:
    """The function that is recorded for a call with a cache."""

    def __init__(self, keyword: str, layout: CacheLayout, rounds: bool) -> None:
        self.keyword, self.layout, self.rounds = keyword, layout, rounds

    def __call__(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        length: Tensor,
        buffers: Sequence[Tensor],
        starts: Sequence[Tensor | None],
        states: Sequence[dict[str, Any]],
        crossed: Any,
        is_padding: Tensor | None,
        rows: Sequence[Tensor] = (),
    ) -> Any:
        """`states` are those of the recurrent layers. `crossed` has the encoder's keys, and which are there.

        With `rows`, each buffer has all the windows of a pool, and those pick one for each row of the batch.
        """
        cache = own = self.cache_of(length.item(), buffers, [NO_START if x is None else x.item() for x in starts])
        for index, state in zip(self.layout.recurrent, states, strict=True):
            vars(own.layers[index]).update(state)
        for index, (buffer, _) in zip(self.layout.filled, self.layout.places[::2], strict=True):
            own.layers[index].is_padding, own.layers[index].rows = is_padding, rows[buffer] if rows else None
        if crossed:
            cache = cache_utils.EncoderDecoderCache(own, cache_utils.DynamicCache())
            cache.cross_attention_cache, cache.is_updated = crossed
        with masks_known_to_be_whole():
            result = forward(*args, **kwargs, **{self.keyword: cache})
        for index in self.layout.filled:
            own.layers[index].check()
        for index, state in zip(self.layout.recurrent, states, strict=True):
            state.update({name: getattr(own.layers[index], name) for name in state})
        return with_cache(result, cache, MARKER)

    def cache_of(self, length: Any, buffers: Sequence[Tensor], starts: Sequence[Any]) -> Any:
        cache, places, parts = cache_utils.DynamicCache(), dict[Any, Tensor](), iter(self.layout.places)
        cache.layer_class_to_replicate = None
        for kind, window, forms in self.layout.layers:
            layer = (buffered(kind) if forms else kind)(**{"sliding_window": window} if window else {})
            if forms:
                pair, layer.rounds = (next(parts), next(parts)), self.rounds
                layer.show([buffers[buffer][row] for buffer, row in pair], length, starts[pair[0][0]], places)
            cache.layers.append(layer)
        return cache


def with_cache(result: Any, old: Any, new: Any) -> Any:
    """Puts `new` where the result has `old`."""
    if type(result) is tuple:
        return tuple(new if value is old else value for value in result)
    for name in [name for name, value in result.items() if value is old] if isinstance(result, dict) else ():
        result[name] = new
    return result
