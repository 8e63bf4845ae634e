"""Finds out in eager what a decoder allows: prompts in chunks, sequences in one batch, and up to which length."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stillrun import _C
from stillrun._generate.pooled_call import POSITIONS, PooledCall
from stillrun._generate.spec import Spec
from stillrun._support.errors import NeedsEagerError
from stillrun._verify.compare import Difference, compare, relative_error

# The tokens of a sample, and those of its first chunk.
LENGTH, FIRST = 7, 3


class Prober:
    def __init__(self, call: PooledCall, forward: Callable[..., Any], spec: Spec) -> None:
        self.call, self.forward, self.spec = call, forward, spec
        generator = torch.Generator().manual_seed(0)
        self.samples = torch.randint(min(spec.vocabulary, 2000), (2, LENGTH), generator=generator)
        self.expected = forward(input_ids=self.samples, use_cache=False).logits.float()
        self.precision = "bfloat16" if call.rounds or call.dtype.itemsize == 2 else "float32"
        self.start_over()

    def start_over(self) -> None:
        self.cache, self.pasts = _C.KvCache.of(str(self.spec), 2, LENGTH), [0, 0]

    def agrees(self, rows: Sequence[int], count: int = 1) -> bool:
        """Feeds those samples their next tokens. Whether the logits are those of each whole sample by itself."""
        pasts = [self.pasts[row] for row in rows]
        tokens = torch.cat([self.samples[row, past : past + count] for row, past in zip(rows, pasts, strict=True)])
        logits = self.call(self.forward, self.cache.arguments(rows, pasts, tokens.tolist()))
        for row in rows:
            self.pasts[row] += count
        expected = torch.stack([self.expected[row, self.pasts[row] - 1] for row in rows])
        return compare(logits, expected, "the logits", self.precision).is_tolerable

    def findings(self) -> tuple[Spec, bool]:
        """Also gives whether a prompt can be read in chunks."""
        takes_chunks = self.agrees([0], FIRST) and self.agrees([0], 2)
        if not takes_chunks:
            self.start_over()
        if not all(self.agrees([row]) for row in ([1, 1] if takes_chunks else [0, 1, 0, 0, 1, 0, 0])):
            raise NeedsEagerError("its answer on a cache of fixed capacity differs from its own")
        batches = self.agrees([1, 0])
        return replace(self.spec, batches=batches, horizon=self.horizon()), takes_chunks

    def difference(self, run: Callable[[Sequence[Tensor]], Tensor | None], precision: str) -> Difference:
        """Of the first sample's logits, from steps that take the arguments of a cache."""
        self.start_over()
        logits = [
            run(self.cache.arguments([0], [past], [token])) for past, token in enumerate(self.samples[0].tolist())
        ]
        expected = list(self.expected[0, :, None])
        return compare(logits, expected, "the logits", self.precision if precision == "float32" else precision)

    def beside(self, token: int, position: int) -> Tensor:
        """The logits of the second sample's next token, in a batch with that token at that position."""
        arguments = self.cache.arguments([1, 0], self.pasts[::-1], [int(self.samples[1, -1]), token])
        arguments[POSITIONS][1] = position
        copies = {id(x): x.clone() for x in self.call.pools_among(arguments)[1]}
        return self.call(self.forward, [copies.get(id(x), x) for x in arguments])[0]

    def horizon(self) -> int:
        """The least position that changes the answers of its neighbours, by more than another token there does."""
        tokens, near, last = self.samples[0].tolist(), self.pasts[0], self.spec.context - 1
        usual = self.beside(tokens[0], near)
        noise = max(1e-6, *(relative_error(self.beside(token, near), usual) for token in tokens[1:3]))

        def mixes(position: int) -> bool:
            return not relative_error(self.beside(tokens[0], position), usual) <= 4 * noise

        return bisect_left(range(last), True, lo=near, key=mixes) if last > near and mixes(last) else last + 1
