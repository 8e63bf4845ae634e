"""Keeps PyTorch's errors and warnings to what a user can act on. Other threads are heard as before."""

import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

import torch


class ThisThread:
    """Tells whether it is asked by the thread that made it, inside its `with` block."""

    def __enter__(self) -> Callable[[], bool]:
        self.thread: int | None = threading.get_ident()
        return lambda: threading.get_ident() == self.thread

    def __exit__(self, *_: object) -> None:
        self.thread = None


class Matcher:
    """Stands in a filter of `warnings` for the regular expression of the message."""

    def __init__(self, match: Callable[[str], object]) -> None:
        self.match = match


@contextmanager
def ignoring(category: type[Warning] = Warning, pattern: str = "") -> Iterator[None]:
    """`warnings.catch_warnings` would swap the filters of the whole process."""
    with ThisThread() as is_ours:
        entry: Any = ("ignore", Matcher(lambda text: is_ours() and re.match(pattern, text)), category, None, 0)
        filters: Any = warnings.filters
        try:
            filters.insert(0, entry)
            yield
        finally:
            with suppress(ValueError):
                filters.remove(entry)


@contextmanager
def quiet_torchscript() -> Iterator[None]:
    """The user did not ask for TorchScript, and can do nothing about its warnings."""
    with (
        ignoring(Warning, r".*(torch\.jit|TorchScript).* (deprecated|not supported)"),
        ignoring(torch.jit._trace.TracerWarning),
    ):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """With no logs, and no warnings but ours. PyTorch's are for the author of a model, and some hold tracebacks."""
    with ExitStack() as stack:
        is_ours = stack.enter_context(ThisThread())

        def is_heard(record: logging.LogRecord) -> bool:
            return record.levelno > logging.ERROR or not is_ours()

        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        for handler in {logging.lastResort, *(each for one in loggers for each in getattr(one, "handlers", ()))}:
            if handler:
                stack.callback(handler.removeFilter, is_heard)
                handler.addFilter(is_heard)
        with ignoring(Warning, "(?!stillrun: )"):
            yield


class Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: TextIO, is_ours: Callable[[], bool]) -> None:
        self.stream, self.is_ours = stream, is_ours

    def write(self, text: str) -> int:
        return len(text) if self.is_ours() else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def muted_stderr() -> Iterator[None]:
    """An export that fails prints its whole graph there."""
    with ThisThread() as is_ours:
        stream = sys.stderr
        muted: Any = stream and Muted(stream, is_ours)
        try:
            sys.stderr = muted
            yield
        finally:
            if sys.stderr is muted:
                sys.stderr = stream
