"""Keeps stdout for the result, and puts all else on stderr."""

import ctypes
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib.util import find_spec

from stillrun._compat.quiet import quietly

STDOUT, STDERR = 1, 2


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """A model may print, and so may a peer's compiler: from Python, from C++ or from another process."""
    sys.stdout.flush()
    saved = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, STDOUT)
        os.close(saved)


@contextmanager
def no_advice() -> Iterator[None]:
    """Only our own warnings show, each as a line."""
    with quietly():
        warnings.filterwarnings("default", "stillrun: ")
        warnings.showwarning = lambda message, *_: print(str(message).partition(" (Triggered")[0], file=sys.stderr)
        yield


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], object]]:
    """Away from a terminal, or without rich, it is a line for each stage."""
    if not (sys.stderr.isatty() and find_spec("rich")):
        announce = cache(lambda stage: print(f"{stage}...", file=sys.stderr, flush=True))
        yield lambda stage, done: announce(stage)
        return

    from rich.console import Console
    from rich.progress import Progress

    # A thread that redraws the bar would take the GIL in the middle of timed calls.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda stage, done: bar.update(task, description=stage, completed=done, refresh=True)
