"""What libraries do differently on a thread whose call is being recorded."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._higher_order_ops import utils as higher_order

from stillrun._compat.threads import patched


@contextmanager
def libraries_for_recording(call_script: Callable[..., Any]) -> Iterator[None]:
    """`call_script` takes the `__call__` of a scripted function, the function and its arguments."""
    with ExitStack() as stack:
        stack.enter_context(patched(torch.jit.ScriptFunction, "__call__", call_script))
        # `torch.cond` and its like go through `torch.compile`, even in eager.
        stack.enter_context(
            patched(higher_order, "_hop_compile_and_call", lambda _, fn, args, kwargs=None: fn(*args, **kwargs or {}))
        )
        # transformers drops a mask that hides nothing, which would need a graph for each case. Tracers are spared that.
        if masking := sys.modules.get("transformers.masking_utils"):
            stack.enter_context(patched(masking, "is_tracing", lambda *_, **__: True))
        yield
