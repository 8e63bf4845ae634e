"""Shows on a terminal what a slow compile is doing."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

PATIENCE_SECONDS = 3.0
CLEAR_LINE = "\r\x1b[K"


@contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Gives a function that names the current stage. The line appears only after a while, and is wiped at the end."""
    stream, start = sys.stderr, monotonic()
    names = ["starting"]
    if not getattr(stream, "isatty", bool)():
        yield names.append
        return
    done = threading.Event()

    def show() -> None:
        if done.wait(PATIENCE_SECONDS):
            return
        while not done.is_set():
            print(f"{CLEAR_LINE}stillrun: {names[-1]} ({monotonic() - start:.0f} s)", end="", file=stream, flush=True)
            done.wait(0.5)
        print(CLEAR_LINE, end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield names.append
    finally:
        done.set()
        thread.join()
