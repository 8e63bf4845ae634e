"""What libraries do differently on a thread whose call is being recorded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch._higher_order_ops import utils as higher_order

from stillrun._compat.threads import patched
from stillrun._compat.transformers_releases import masks_for_recording


@contextmanager
def libraries_for_recording(call_script: Callable[..., Any]) -> Iterator[None]:
    """`call_script` takes the `__call__` of a scripted function, the function and its arguments."""
    with patched(torch.jit.ScriptFunction, "__call__", call_script), masks_for_recording():
        yield


def masks_known_to_be_whole() -> AbstractContextManager[None]:
    """transformers pads a mask that is shorter than the cache. To find that out, a graph would read the position."""
    return patched(
        import_module("transformers.masking_utils"), "prepare_padding_mask", lambda _, mask, *__, **___: mask
    )


def control_flow_in_python() -> AbstractContextManager[None]:
    """`torch.cond` and its like go through `torch.compile`, even in eager."""
    return patched(
        higher_order, "_hop_compile_and_call", lambda _, work, args, kwargs=None: work(*args, **kwargs or {})
    )
