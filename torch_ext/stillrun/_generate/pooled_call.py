"""A model's `forward` over a generator's cache, where it sees its sequences as a batch that is padded on the left."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import DynamicCache

from stillrun._accelerate.caches import CacheLayout
from stillrun._accelerate.shown_cache import BufferedCall, recurrent_state
from stillrun._capture.state import Place, read_state, write_state
from stillrun._libraries import CACHE_KEYWORDS
from stillrun._support.errors import NeedsEagerError
from stillrun._support.messages import cause_of

# The arguments that come before the pools, and those for each pool. runtime/generate/kv_cache.h lists them.
TOKENS, POSITIONS, MASK, LENGTH, SLOTS, FIRST_POOL = range(6)
PER_POOL = 4


class PooledCall:
    """The function that is recorded. It gives the logits of each row's last token."""

    def __init__(self, model: Any, rounds: bool) -> None:
        """With `rounds`, keys and values are kept in bfloat16."""
        self.model, self.rounds = model, rounds
        self.parameters = set(inspect.signature(type(model).forward).parameters)
        self.keyword = next((name for name in CACHE_KEYWORDS if name in self.parameters), "")
        if not self.keyword:
            raise NeedsEagerError("its forward takes no cache")
        cache = DynamicCache(config=model.config)
        try:
            logits = model(input_ids=torch.ones(1, 2, dtype=torch.long), use_cache=True, **{self.keyword: cache}).logits
        except (AttributeError, ValueError) as error:
            raise NeedsEagerError(f"it does not take a DynamicCache. {cause_of(error)}") from error
        self.vocabulary, self.dtype = logits.shape[-1], model.dtype
        self.layout = CacheLayout.of(cache).in_halves() if rounds else CacheLayout.of(cache)
        self.states = [recurrent_state(cache.layers[index]) for index in self.layout.recurrent]
        self.scratch: list[Place] = []  # What it assigns or writes to, and that no later call may depend on.

    def state_tensors(self) -> list[Tensor]:
        return [x for x in pytree.tree_leaves(self.states) if isinstance(x, Tensor) and x.dim()]

    def pools_among(self, arguments: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Those of keys, and those of states."""
        end = FIRST_POOL + PER_POOL * len(self.layout.forms)
        return arguments[FIRST_POOL:end:PER_POOL], arguments[end:]

    def __call__(self, forward: Callable[..., Any], arguments: Sequence[Tensor], _: object = None) -> Tensor:
        tokens, positions, mask, length, slots = arguments[:FIRST_POOL]
        end = FIRST_POOL + PER_POOL * len(self.layout.forms)
        pools, spans, rows, starts = (arguments[FIRST_POOL + i : end : PER_POOL] for i in range(PER_POOL))
        windows = [x.unfold(2, span.shape[0], 1).permute(0, 2, 1, 4, 3) for x, span in zip(pools, spans, strict=True)]
        offsets = [start if form.window else None for start, form in zip(starts, self.layout.forms, strict=True)]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        kwargs: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask if pools else None, "use_cache": True}
        kwargs |= {name: value for name, value in optional.items() if name in self.parameters}

        # A state has a row for each slot, but for one with no dimensions, which counts the tokens.
        pooled = iter(arguments[end:])
        states = pytree.tree_map_only(Tensor, lambda x: next(pooled)[slots] if x.dim() else length.clone(), self.states)
        with self.leaving_no_trace():
            call = BufferedCall(self.keyword, self.layout, self.rounds)
            result = call(forward, (), kwargs, length, windows, offsets, states, None, None, rows)
        logits: Tensor = result.logits[:, -1].float()
        changed = [x for x in pytree.tree_leaves(states) if isinstance(x, Tensor) and x.dim()]
        for pool, state in zip(arguments[end:], changed, strict=True):
            pool[slots] = state.to(pool.dtype)
        return logits

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        before = read_state(self.model, self.scratch)
        write_state(self.model, self.scratch, pytree.tree_map_only(Tensor, torch.clone, before))
        try:
            yield
        finally:
            write_state(self.model, self.scratch, before)
