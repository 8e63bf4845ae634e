"""A call that takes a cache of transformers: a prompt, or a step of generation."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillrun import _C
from stillrun._accelerate.beams import with_shared_encoder
from stillrun._accelerate.caches import CacheLayout, KvBuffers, buffers_by_cache, halves_of, held_by, kind_of
from stillrun._accelerate.chunks import LEAST_CHUNK, bounds_of, joined, unlike_any
from stillrun._accelerate.entry import Entry
from stillrun._accelerate.freeing import substituting
from stillrun._accelerate.job import Job, frugal_caller
from stillrun._accelerate.modes import ModeError
from stillrun._accelerate.proofs import check_capacity, check_token_wise
from stillrun._accelerate.shown_cache import MARKER, BufferedCall, OtherLayout, recurrent_state, with_cache
from stillrun._capture.recording import Recording, dry_run
from stillrun._support.errors import NeedsEagerError, is_out_of_memory

# The arguments that have something for each new token, with the axis.
BY_TOKEN = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "cache_position": -1}

# For calls that seldom have the sizes of an earlier one. A plan of a language model takes megabytes.
FEW_PLANS = {"max_plans": "6"}


def run_with_cache(
    entry: Entry, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], keyword: str
) -> Any:
    """On buffers of fixed capacity if the model allows, or else on the cache itself, with a plan for each length."""
    own, cross = halves_of(kwargs[keyword])
    wants_attentions = kwargs.get(
        "output_attentions", getattr(vars(entry.module).get("config"), "output_attentions", 0)
    )
    has_keys = own.layer_class_to_replicate or any(hasattr(layer, "update") for layer in own.layers)

    def run(given: dict[str, Any]) -> Any:
        return CachedCall(entry, forward, args, given, keyword).run()

    try:
        if has_keys and not wants_attentions:
            return run(kwargs) if cross is None or args else with_shared_encoder(run, kwargs, own, cross)
    except OtherLayout:  # The next call finds the new one.
        entry.cache_layouts.clear()
    except ModeError:
        raise
    except NeedsEagerError:
        pass
    return entry.run(forward, Job((args, kwargs), settings=FEW_PLANS if has_keys else {}))


class CachedCall:
    """Turns the call into jobs on the buffers of its cache."""

    def __init__(
        self, entry: Entry, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], keyword: str
    ) -> None:
        self.entry, self.forward, self.keyword, self.cache = entry, forward, keyword, kwargs[keyword]
        self.own, self.cross = halves_of(self.cache)
        prefix = "" if self.cross is None else "decoder_"
        self.mask_name, names = f"{prefix}attention_mask", (f"{prefix}input_ids", f"{prefix}inputs_embeds")
        if self.cross is not None and not any(kwargs.get(name) is not None for name in names):  # A decoder by itself.
            self.mask_name, names = "attention_mask", ("input_ids", "inputs_embeds")
        tokens = next((kwargs[name] for name in names if kwargs.get(name) is not None), args[0] if args else None)
        if not isinstance(tokens, Tensor) or tokens.dim() < 2 or not tokens.numel() or len(args) > 1:
            raise NeedsEagerError("its tokens are not given by keyword")
        self.batch, self.new = tokens.shape[:2]
        self.args = args
        self.is_fused = getattr(vars(entry.module).get("config"), "_attn_implementation", None) == "sdpa"
        # Other attention than PyTorch's own would need a copy of all the keys in float32, at each step.
        self.rounds = self.is_fused and entry.owner.weights.quantization.precision != "float32"
        self.mask: Any = kwargs.get(self.mask_name)
        self.kwargs = {name: value for name, value in sorted(kwargs.items()) if name not in (keyword, self.mask_name)}
        # Assisted decoding asks for the logits of a few tokens, and for another number of them each time.
        if type(count := kwargs.get("logits_to_keep")) is int and count > 1:
            self.kwargs["logits_to_keep"] = torch.arange(max(self.new - count, 0), self.new)

    def run(self) -> Any:
        held = held_by(self.own)
        if torch.is_grad_enabled() and any(part.requires_grad for part in held):
            self.entry.owner.refuse_gradients()
        self.kv = kv = self.buffers_for(held)
        # A recurrent layer takes the end of the mask for that of the new tokens, so there is room for a copy.
        kv.prepare(self.own, held, self.batch, self.new * (2 if kv.layout.recurrent else 1))
        if self.mask is not None and getattr(self.mask, "shape", None) != (self.batch, kv.length + self.new):
            raise NeedsEagerError("its mask is not one row for each sample")
        if self.new > 1 and self.shows_blind_rows():
            raise NeedsEagerError("it gives what its padding attends to")
        # Nobody sees the keys of the padding then, so they may be zeros, and the plan need not compute them.
        may_drop = self.new > 1 and self.mask is not None and self.is_fused and frugal_caller.get() is self.entry.module
        self.drops_padding = may_drop and not self.mask[:, -self.new :].all()
        self.states = [recurrent_state(self.own.layers[index]) for index in kv.layout.recurrent]
        result = self.in_chunks() if self.new >= LEAST_CHUNK and self.can_be_cut() else None
        if result is None:
            job = self.job(0, self.new)
            job.miniature = self.miniature if self.new * self.batch > 4 * LEAST_CHUNK and self.can_be_cut() else None
            result = self.entry.run(self.forward, job)
        for index, state in zip(kv.layout.recurrent, self.states, strict=True):
            vars(self.own.layers[index]).update(state)
        kv.advance(self.own, self.new)
        return with_cache(result, MARKER, self.cache)

    def shows_blind_rows(self) -> bool:
        """A token that may see no key averages all that there are, unless PyTorch's attention gives it zeros."""
        count = self.kwargs.get("logits_to_keep")
        is_last_only = type(count) is int and count == 1 and not self.kwargs.get("output_hidden_states")
        if is_last_only or self.is_fused or self.mask is None:
            return False
        return not self.mask[:, -self.new :].all()

    def buffers_for(self, held: list[Tensor]) -> KvBuffers:
        kv = buffers_by_cache.get(self.own)
        if kv is None or not kv.are_viewed_by(held):
            layout = CacheLayout.of(self.own) if held else self.layout_when_filled()
            if not layout.filled:
                raise NeedsEagerError("it leaves its cache empty")
            layout = layout.in_halves() if self.rounds else layout
            if kv is None or kv.layout is not layout:
                kv = buffers_by_cache[self.own] = KvBuffers(layout)
        return kv

    def layout_when_filled(self) -> CacheLayout:
        """Only a call tells what an empty cache will hold."""
        key = tuple(map(kind_of, self.own.layers))
        if key not in self.entry.cache_layouts:
            caches, new = [], 1 if self.can_be_cut() else self.new

            def fill() -> None:
                caches.append(copy_of(self.cache))
                self.in_eager(0, new, self.forward, caches[-1])

            try:
                with self.entry.lock, substituting(self.entry.owner.weights):
                    dry_run(self.entry.example_of(self.forward, Job(())), fill)
            except Exception as error:
                if isinstance(error, NeedsEagerError):
                    self.entry.cache_layouts[key] = CacheLayout(())
                if isinstance(error, NeedsEagerError) or is_out_of_memory(error):
                    raise
                raise NeedsEagerError("it fails on its first token") from error
            self.entry.cache_layouts[key] = CacheLayout.of(halves_of(caches[0])[0])
        layout: CacheLayout = self.entry.cache_layouts[key]
        return layout

    def can_be_cut(self) -> bool:
        """Whether it is known what a part of the call is. An image, for one, belongs to no single token."""
        tensors = {name: value for name, value in self.kwargs.items() if not isinstance(value, bool | int | str | None)}
        return self.cross is None and all(
            name in BY_TOKEN and isinstance(value, Tensor) and value.shape[BY_TOKEN[name]] == self.new
            for name, value in tensors.items()
        )

    def part(self, start: int, stop: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for some of the tokens, but for the cache and the mask."""
        if stop - start == self.new:
            return self.args, self.kwargs

        def cut(value: Any, axis: int) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.narrow(axis, start, stop - start).clone(memory_format=torch.contiguous_format)

        kwargs = {name: cut(value, BY_TOKEN.get(name, 1)) for name, value in self.kwargs.items()}
        return tuple(cut(value, 1) for value in self.args), kwargs

    def mask_until(self, stop: int) -> Any:
        return self.mask if stop == self.new or self.mask is None else self.mask[:, : stop - self.new]

    def job(self, start: int, stop: int, is_chunk: bool = False) -> Job:
        kv, (args, kwargs), end = self.kv, self.part(start, stop), self.kv.length + stop
        padded = _C.padded_mask(self.mask, self.batch, end, kv.capacity)  # So its size tells nothing of the position.
        if kv.layout.recurrent:
            padded[:, start - stop :] = padded[:, end + start - stop : end]
        buffers, starts = kv.visible(self.new)
        crossed = None if self.cross is None else (self.cross, self.cache.is_updated)
        return Job(
            (
                args,
                kwargs | {self.mask_name: padded},
                _C.number(kv.length + start),
                tuple(buffers),
                tuple(starts),
                tuple(self.states),
                crossed,
                padded[:, kv.length + start : end] == 0 if self.drops_padding else None,
            ),
            BufferedCall(self.keyword, kv.layout, self.rounds),
            (self.keyword, kv.layout, self.rounds, is_chunk, stop - start == 1),
            buffers,
            self.in_halves if is_chunk else lambda forward: self.in_eager(start, stop, forward, copy_of(self.cache)),
            partial(self.vet, is_chunk),
            settings={} if is_chunk or stop - start == 1 else FEW_PLANS,
            note=f"; {'a chunk of a prompt' if is_chunk else 'a step' if stop - start == 1 else 'a prompt'}",
        )

    def in_eager(self, start: int, stop: int, forward: Callable[..., Any], cache: Any) -> Any:
        args, kwargs = self.part(start, stop)
        result = forward(*args, **kwargs, **{self.keyword: cache, self.mask_name: self.mask_until(stop)})
        return with_cache(result, cache, MARKER)

    def in_halves(self, forward: Callable[..., Any]) -> Any:
        """If this is what a recording of the whole gives, then no token attends to a later one."""
        cache, middle = copy_of(self.cache), self.new // 2
        return joined(partial(self.in_eager, forward=forward, cache=cache), [(0, middle), (middle, self.new)])

    def shortened(self) -> "CachedCall":
        """The call on its last few tokens alone, with no padding."""
        sizes = {size for x in self.entry.module.parameters() for size in x.shape}
        sizes |= {self.batch, self.kv.capacity, *(x.shape[3] for x in self.kv.visible(self.new)[0])}
        short = copy.copy(self)
        short.new = unlike_any(sizes, self.new)
        short.args, short.kwargs = self.part(self.new - short.new, self.new)
        short.mask = None
        return short

    def miniature(self, is_chunk: bool = False) -> Job:
        short = self.shortened()
        return short.job(0, short.new, is_chunk)

    def in_chunks(self) -> Any:
        """None if that could change the answer."""

        def run(start: int, stop: int) -> Any:
            job = self.job(start, stop, is_chunk=True)
            job.miniature, job.needs_miniature = partial(self.miniature, is_chunk=True), True
            return self.entry.run(self.forward, job)

        try:
            return None if self.states or self.entry.state else joined(run, bounds_of(self.new))
        except ModeError:
            raise
        except NeedsEagerError:
            return None

    def vet(self, is_chunk: bool, recording: Recording) -> None:
        check_capacity(recording.module.graph, self.kv.capacity)
        if is_chunk and (recording.written or recording.edits or recording.dependencies.state):
            raise NeedsEagerError("it keeps state")
        if is_chunk:
            check_token_wise(recording.module.graph, self.new)


def copy_of(cache: Any) -> Any:
    """A copy that shares the keys and values, which a dynamic cache never writes to."""

    def copy_layer(layer: Any) -> Any:
        other = object.__new__(type(layer))
        vars(other).update(vars(layer) | copy.deepcopy(recurrent_state(layer)))
        return other

    layers = [layer for half in halves_of(cache) if half is not None for layer in half.layers]
    return copy.deepcopy(cache, {id(layer): copy_layer(layer) for layer in layers})
