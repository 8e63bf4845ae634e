"""Takes the caches of transformers apart, and puts them together.

The library has two pytree formats for a cache, and a process can register only one. So nothing here asks which it has:
the context of a node tells its format. A third format is ours, since neither suits a capture: one forgets how many
tokens a sliding window has seen, and the other is private to the library's exporter.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from stillrun._compat.transformers_releases import start_layer

CACHES = "transformers.cache_utils"
HALVES = ("self_attention_cache", "cross_attention_cache")
PARTS = ("key_cache", "value_cache", "lengths")
LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
COUNTERS = ("cumulative_length",)  # The attributes of a layer that grow with each call.


class Format(NamedTuple):
    """The functions of a pytree node."""

    split: Callable[[Any], tuple[list[tuple[Any, Any]], Any]]  # to (key, child) pairs, and a context
    join: Callable[[Any, Any], Any]  # from children and a context


def split_dynamic(cache: Any) -> tuple[list[tuple[Any, Any]], Any]:
    if others := {type(layer).__name__ for layer in cache.layers} - set(LAYERS):
        raise TypeError(f"stillrun: a model cannot take or return a cache with a {others.pop()}. Pass use_cache=False")
    filled = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    seen = [layer.cumulative_length for layer in filled if hasattr(layer, "sliding_window")]
    lengths = [torch.scalar_tensor(length, dtype=torch.long) for length in seen]
    parts = [layer.keys for layer in filled], [layer.values for layer in filled], lengths
    layers = tuple((type(one).__name__, getattr(one, "sliding_window", 0), one in filled) for one in cache.layers)
    return [(pytree.MappingKey(name), part) for name, part in zip(PARTS, parts, strict=True)], layers


def join_dynamic(children: Any, layers: Any) -> Any:
    caches = import_module(CACHES)
    keys, values, lengths = map(iter, children)
    cache = caches.DynamicCache()
    for name, window, is_filled in layers:
        layer = getattr(caches, name)(**({"sliding_window": window} if window else {}))
        cache.layers.append(layer)
        if is_filled:
            states = next(keys), next(values)
            if isinstance(states[0], torch.Tensor):  # Export also fills a tree with stand-ins.
                start_layer(layer, *states)
            layer.keys, layer.values = states
        if is_filled and window:
            length = next(lengths)
            layer.cumulative_length = length.item() if isinstance(length, torch.Tensor) else length
    return cache


def split_halves(cache: Any) -> tuple[list[tuple[Any, Any]], Any]:
    return [(pytree.GetAttrKey(half), getattr(cache, half)) for half in HALVES], None


OURS = {
    "DynamicCache": Format(split_dynamic, join_dynamic),
    "EncoderDecoderCache": Format(split_halves, lambda halves, _: import_module(CACHES).EncoderDecoderCache(*halves)),
}


def own_format(kind: type) -> Format | None:
    return OURS.get(kind.__name__) if kind.__module__ == CACHES else None


def stored_format(kind: type, context: Any) -> Format | None:
    """That in which a node with this context was written, if the class is a cache."""
    if isinstance(context, dict) and "_t" in context:
        exporter = import_module("transformers.exporters.exporter_dynamo")
        return Format(exporter._pytree_flatten_with_keys, exporter._pytree_unflatten)
    if own_format(kind) and isinstance(context, list):
        old = import_module("transformers.integrations.executorch")
        return Format(
            lambda cache: old._flatten_cache_dict_with_keys(
                old._get_cache_dict(cache), old._get_dynamic_cache_layout(cache)
            ),
            old._unflatten_dynamic_cache,
        )
    return own_format(kind)


def stored_keys(kind: type, context: Any, count: int) -> list[Any]:
    """Those of the children of such a node."""
    if isinstance(context, dict):
        return [pytree.SequenceKey(index) for index in range(count)]
    is_dynamic = kind.__name__ == "DynamicCache"
    return [pytree.MappingKey(part) for part in PARTS[:count]] if is_dynamic else list(map(pytree.GetAttrKey, HALVES))


def part_names(name: str, context: Any, count: int) -> list[str]:
    """The same for a class that is known only as "module:name". Empty if its children have no names."""
    names = {f"{CACHES}:DynamicCache": PARTS, f"{CACHES}:EncoderDecoderCache": HALVES}.get(name, ())
    return [] if isinstance(context, dict) else list(names[:count])
