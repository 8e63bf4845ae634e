"""Generation in C++: token ids in, and a stream of token ids out."""

import operator
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, Unpack

from torch import nn

from stillrun import _C
from stillrun._model.options import Options, settings_of
from stillrun._support.errors import naming_lack_of_memory
from stillrun._weights.quantization import Quantization

MAX_BATCH, CACHE_BYTES = 16, 2 << 30

Finish = Literal["stop", "length", "cancelled", "failed"]
FINISHES: tuple[Finish | None, ...] = (None, "stop", "length", "cancelled", "failed")


@dataclass(frozen=True)
class GeneratorStats:
    """What a generator has done since it was made, and what it holds now."""

    running: int
    waiting: int
    cache_bytes: int
    read_tokens: int  # By the model: those of prompts that no cache had, and the new ones as they came.
    new_tokens: int
    steps: int  # calls of the model


class Stream:
    """The new tokens of one request, as an iterator. Dropping it cancels the request."""

    def __init__(self, stream: _C.Stream, generator: _C.Generator) -> None:
        self._stream, self._generator = stream, generator  # While that lives, it is closed at exit.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        if (token := self._stream.next()) is None:
            raise StopIteration
        return token

    def cancel(self) -> None:
        """End the request and free its place. Any thread may call it."""
        self._stream.cancel()

    @property
    def finish_reason(self) -> Finish | None:
        """None until the last token has been taken."""
        return FINISHES[self._stream.finish()]

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from an earlier request's cache. It is known with the first token."""
        return self._stream.cached_tokens()


class Generator:
    """Generates with a decoder of transformers, for any number of threads at once. Their requests share each step.

    It has its own copy of the weights. At most `max_batch` requests run at once, and their keys and values take at most
    `cache_bytes`. The others wait. `keep_float` and the other options are those of `compile`.
    """

    def __init__(
        self,
        model: nn.Module,
        /,
        *,
        max_batch: int = MAX_BATCH,
        cache_bytes: int = CACHE_BYTES,
        keep_float: str | Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        from stillrun._generate.recording import record_decoder  # here, since it imports transformers

        settings, limits = settings_of(options), (integer("max_batch", max_batch), integer("cache_bytes", cache_bytes))
        with naming_lack_of_memory("make a generator"):
            self._start(record_decoder(model, settings, Quantization.of(settings, None, keep_float)), *limits)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        max_batch: int = MAX_BATCH,
        cache_bytes: int = CACHE_BYTES,
        mmap: bool = True,
        verify: bool = True,
    ) -> Self:
        """Open a file that `save` or `stillrun pack` wrote. Such a file is code, so load only what you trust."""
        generator, limits = cls.__new__(cls), (integer("max_batch", max_batch), integer("cache_bytes", cache_bytes))
        generator._start(_C.Decoder.load(os.fsdecode(path), bool(mmap), bool(verify)), *limits)
        return generator

    def _start(self, decoder: _C.Decoder, max_batch: int, cache_bytes: int) -> None:
        self._decoder, self._generator = decoder, _C.Generator.of(decoder, max_batch, cache_bytes)
        weakref.finalize(self._generator, close, weakref.ref(self._generator))  # No step may outlast the interpreter.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it for `Generator.load`, in Python or in C++. `path` has the old contents or the new, never a part."""
        self._decoder.save(os.fsdecode(path), {})

    def generate(
        self,
        prompt: Iterable[int],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Stream:
        """Start a request, and return at once. The prompt is a list of token ids, or a tensor with one row of them.

        What is left out follows the model's `generation_config`, and `max_new_tokens` then fills the context. A
        `temperature` of 0 is greedy search. The stream ends with the first of the `stop_tokens`.
        """
        return Stream(
            self._generator.generate(
                token_ids("the prompt", prompt),
                None if max_new_tokens is None else integer("max_new_tokens", max_new_tokens),
                real("temperature", temperature),
                None if top_k is None else integer("top_k", top_k),
                real("top_p", top_p),
                real("min_p", min_p),
                real("repetition_penalty", repetition_penalty),
                None if seed is None else integer("seed", seed, limit=1 << 64) % (1 << 64),
                None if stop_tokens is None else token_ids("stop_tokens", stop_tokens),
            ),
            self._generator,
        )

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together, by the model and by `cache_bytes`."""
        return self._generator.context()

    def stats(self) -> GeneratorStats:
        """Count requests, tokens and bytes."""
        return GeneratorStats(*self._generator.stats())

    def close(self) -> None:
        """Cancel all requests, and refuse new ones."""
        self._generator.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("stillrun: a generator cannot be pickled or copied. Save it, and load it where it is needed")


def close(generator: "weakref.ref[_C.Generator]") -> None:
    if alive := generator():
        alive.close()


def integer(name: str, value: Any, limit: int = 1 << 63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"stillrun: {name} must be an integer, but is a {type(value).__name__}") from None
    if not -limit <= number < limit:
        raise ValueError(f"stillrun: {name} is out of range")
    return number


def real(name: str, value: Any) -> float | None:
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"stillrun: {name} must be a number, but is a {type(value).__name__}")
    return None if value is None else float(value)


def token_ids(name: str, tokens: Any) -> list[int]:
    if hasattr(tokens, "tolist"):
        tokens = (tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens).tolist()
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable) or hasattr(tokens, "keys"):
        raise TypeError(f"stillrun: {name} must be a list of token ids, but is a {type(tokens).__name__}")
    return [integer(f"each token of {name}", token) for token in tokens]
