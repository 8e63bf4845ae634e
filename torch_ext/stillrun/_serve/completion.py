"""Turns a stream of tokens into text, as it comes."""

from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

from tokenizers.decoders import DecodeStream

from stillrun._generate import Stream


class Completion:
    """Iterating gives pieces of whole characters, up to the first of the stop strings."""

    def __init__(self, stream: Stream, tokenizer: Any, stops: Sequence[str] = (), before: Sequence[int] = ()) -> None:
        """`before` has the tokens that the text goes on from, which decide whether it starts with a space."""
        self.stream, self.tokenizer, self.stops, self.before = stream, tokenizer, stops, before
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
        decoder, pending = DecodeStream(list(self.before), skip_special_tokens=True), []
        for token in tokens:
            pending.append(token)
            if piece := decoder.step(self.tokenizer, token):
                pending.clear()
                yield piece
        yield self.tokenizer.decode(pending, skip_special_tokens=True)  # It may have ended within a character.
