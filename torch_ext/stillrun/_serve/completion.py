"""Turns a stream of tokens into text, as it comes."""

from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

from stillrun._generate import Stream

# So many tokens that end no character are no text.
MOST_PENDING = 256


class Completion:
    """Iterating gives pieces of whole characters, up to the first of the stop strings."""

    def __init__(self, stream: Stream, tokenizer: Any, stops: Sequence[str] = (), goes_on: bool = False) -> None:
        """With `goes_on` it continues a text, and so may start with a space."""
        self.stream, self.tokenizer, self.stops, self.goes_on = stream, tokenizer, stops, goes_on
        self.tokens = 0
        self.first_token_at: float | None = None
        self.finish_reason = "stop"

    def __iter__(self) -> Iterator[str]:
        held = ""  # It may be the start of a stop string.
        for piece in self.decoded(self.counted()):
            held += piece
            if places := [held.index(stop) for stop in self.stops if stop in held]:
                self.stream.cancel()
                yield from filter(None, [held[: min(places)]])
                return
            free = next(i for i in range(len(held) + 1) if i == len(held) or self.may_stop(held[i:]))
            yield from filter(None, [held[:free]])
            held = held[free:]
        self.finish_reason = "length" if self.stream.finish_reason == "length" else "stop"
        yield from filter(None, [held])

    def may_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self.stops)

    def counted(self) -> Iterator[int]:
        """All but a stop token."""
        for token in self.stream:
            self.tokens, self.first_token_at = self.tokens + 1, self.first_token_at or perf_counter()
            if self.stream.finish_reason != "stop":
                yield token

    def decoded(self, tokens: Iterable[int]) -> Iterator[str]:
        """Each piece is decoded after a plain letter, since a tokenizer may drop the space that a text starts with.

        The library's own `DecodeStream` raises on a stray byte, which sampling can give.
        """
        letter = self.tokenizer.encode("a", add_special_tokens=False).ids
        before, pending = letter if self.goes_on else [], list[int]()

        def text() -> str:
            return str(self.tokenizer.decode(before + pending)[len(self.tokenizer.decode(before)) :])

        for token in tokens:
            pending.append(token)
            piece = text()
            if (piece and not piece.endswith("\N{REPLACEMENT CHARACTER}")) or len(pending) == MOST_PENDING:
                yield piece
                before, pending = letter, []
        yield text()
