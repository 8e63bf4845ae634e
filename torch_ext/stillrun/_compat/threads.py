"""Patches that only the thread which asks for one can see."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from threading import get_ident
from typing import Any

lock = threading.Lock()
patches: dict[tuple[Any, str], "Patch"] = {}
pauses: list[bool] = []  # For each, whether the collector of cycles was on before it.


class Patch:
    """It stands in its owner for as long as any thread uses it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.was_inherited, self.original = name not in vars(owner), getattr(owner, name)
        self.replacements: dict[int, Callable[..., Any]] = {}
        self.observers: list[Callable[..., None]] = []
        original, find, observers = self.original, self.replacements.get, self.observers

        @wraps(original)
        def shim(*args: Any, **kwargs: Any) -> Any:
            if replacement := find(get_ident()):
                return replacement(original, *args, **kwargs)
            for observer in observers:
                observer(*args, **kwargs)
            return original(*args, **kwargs)

        vars(shim)["unpatched"] = original
        setattr(owner, name, shim)


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any], observer: Any = None) -> Iterator[None]:
    """`replacement` takes the original function and then its arguments. `observer` is told of other threads' calls."""
    with lock:
        patch = patches.get((owner, name)) or patches.setdefault((owner, name), Patch(owner, name))
        outer = patch.replacements.get(get_ident())
        patch.replacements[get_ident()] = replacement
        patch.observers += [observer] if observer else []
    try:
        yield
    finally:
        with lock:
            patch.observers[:] = [other for other in patch.observers if other is not observer]
            if outer:
                patch.replacements[get_ident()] = outer
            else:
                del patch.replacements[get_ident()]
            if not patch.replacements:
                del patches[owner, name]
                delattr(owner, name) if patch.was_inherited else setattr(owner, name, patch.original)


@contextmanager
def without_collector() -> Iterator[None]:
    """Cycles are collected again once the last thread has left."""
    with lock:
        pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with lock:
            if pauses.pop():
                gc.enable()


def unpatched(function: Any) -> Any:
    return vars(function).get("unpatched", function)
