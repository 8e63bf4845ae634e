"""A dispatch mode that is this thread's alone.

`TorchDispatchMode` imports Dynamo, which takes seconds, and sets flags that all threads see.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C import _SetExcludeDispatchKeyGuard as excluded

from stillrun import _C

# Takes an overload, its arguments and its keywords, and gives its result.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Mode:
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # PyTorch turns these off for a mode. An operator that conjugates lazily within, as `hfft` does, needs them.
        with excluded(DispatchKey.Conjugate, False), excluded(DispatchKey.Negative, False):
            return _C.unprofiled(self.handler, op, args, kwargs or {})


@contextmanager
def operators_through(handler: Handler) -> Iterator[None]:
    """Each operator goes to the handler as it was called. Autograd is off, so `linear` is not taken apart."""
    torch._C._push_on_torch_dispatch_stack(Mode(handler))  # type: ignore[arg-type]
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
