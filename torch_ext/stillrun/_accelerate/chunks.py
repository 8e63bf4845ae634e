"""Cuts a prompt into chunks of a few fixed lengths. So memory grows with its length alone, and it needs no new plan."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from stillrun._trees.flat import Assembler, Flat

# Each chunk streams all the weights once. From 16 rows on, the arithmetic takes about as long as that.
LEAST_CHUNK, LARGEST_CHUNK = 16, 256

PRIMES = (13, 11, 7, 17, 19, 23, 29, 31)


def bounds_of(tokens: int) -> list[tuple[int, int]]:
    """Powers of two. The last chunk may go over some tokens again."""
    bounds, done = [], 0
    while done < tokens:
        size = min(LARGEST_CHUNK, 1 << max(tokens - done, LEAST_CHUNK).bit_length() - 1)
        if 8 * (tokens - done) >= 7 * 2 * size and 2 * size <= min(tokens, LARGEST_CHUNK):  # One, in place of three.
            size *= 2
        done = min(done + size, tokens)
        bounds.append((done - size, done))
    return bounds


def joined(run: Callable[[int, int], Any], bounds: Sequence[tuple[int, int]]) -> Any:
    """Runs each chunk. A result is either by token, along its second axis, or of the last token alone."""
    whole: dict[int, Tensor] = {}
    for start, stop in bounds:
        form = (flat := Flat()).add(run(start, stop))
        for index, leaf in enumerate(flat.leaves):
            if leaf.shape[1] == stop - start and len(bounds) > 1:
                if index not in whole:
                    whole[index] = leaf.new_empty(leaf.shape[0], bounds[-1][1], *leaf.shape[2:])
                whole[index][:, start:stop] = leaf
    return Assembler(whole.get(index, leaf) for index, leaf in enumerate(flat.leaves)).build(form)


def unlike_any(sizes: Collection[int], most: int) -> int:
    """A small number of tokens that divides none of the sizes, if there is one."""
    fitting = [prime for prime in PRIMES if prime <= most]
    return next((prime for prime in fitting if all(size % prime for size in sizes)), next(iter(fitting), most))
