"""Beam search without copies: beams share their encoder's keys, and swap only the positions in which they differ."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stillrun._accelerate.caches import buffers_by_cache, halves_of, held_by
from stillrun._accelerate.modes import ModeError

# For a cache of an encoder's keys: how many rows in turn are the same, and the tensors of which that is known.
repeats_by_cache: "weakref.WeakKeyDictionary[Any, tuple[int, list[Tensor]]]" = weakref.WeakKeyDictionary()


def with_shared_encoder(run: Callable[[dict[str, Any]], Any], kwargs: dict[str, Any], own: Any, cross: Any) -> Any:
    """The first step of a search has each input once for each beam, so it runs on one of each."""
    if held_by(cross) or held_by(own) or kwargs.get("encoder_outputs") is None:
        return run(kwargs)
    caches = {name: value for name, value in kwargs.items() if hasattr(value, "cross_attention_cache")}
    leaves, nesting = pytree.tree_flatten({name: value for name, value in kwargs.items() if name not in caches})
    if (repeats := repeats_of([x for x in leaves if isinstance(x, Tensor)])) == 1:
        return run(kwargs)
    thinned = [
        x[::repeats].clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in leaves
    ]
    result = run(pytree.tree_unflatten(thinned, nesting) | caches)
    own.batch_repeat_interleave(repeats)
    for layer in cross.layers:
        layer.keys, layer.values = (
            x.expand(repeats, *x.shape[1:]) if len(x) == 1 else x.repeat_interleave(repeats, 0)
            for x in (layer.keys, layer.values)
        )
    repeats_by_cache[cross] = repeats, held_by(cross)
    given = {id(part): whole for part, whole in zip(thinned, leaves, strict=True)}

    def repeated(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.dim():
            return x
        return given[id(x)] if id(x) in given else x.repeat_interleave(repeats, 0)

    return pytree.tree_map(repeated, result, is_leaf=lambda x: any(x is cache for cache in caches.values()))


def repeats_of(tensors: list[Tensor]) -> int:
    """How many rows in turn are the same in all of them."""
    if len(batches := {x.shape[:1] for x in tensors}) != 1 or not (batch := sum(*batches)):
        return 1
    repeats = next((row for row in range(1, batch) if not all(torch.equal(x[0], x[row]) for x in tensors)), batch)
    others = (row for row in range(repeats, batch) if row % repeats)
    is_even = batch % repeats == 0 and all(torch.equal(x[row - 1], x[row]) for row in others for x in tensors)
    return repeats if is_even else 1


def reorder_cache(cache: Any, order: Tensor) -> Any:
    """Stands in for a model's `_reorder_cache`."""
    try:
        own, cross = halves_of(cache)
    except ModeError:
        cache.reorder_cache(order)
        return cache
    if not ((kv := buffers_by_cache.get(own)) and kv.reorder(held_by(own), order)):
        own.reorder_cache(order)
    if cross is not None and not is_unmoved(cross, order):
        cross.reorder_cache(order)
    return cache


def is_unmoved(cross: Any, order: Tensor) -> bool:
    (repeats, known), held = repeats_by_cache.get(cross, (1, [])), held_by(cross)
    is_known = len(known) == len(held) > 0 and all(map(operator.is_, known, held))
    return is_known and torch.equal(order // repeats, torch.arange(len(held[0])).to(order) // repeats)
