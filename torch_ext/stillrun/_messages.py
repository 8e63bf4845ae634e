"""Keeps PyTorch's errors and warnings to what a user can act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def quiet_torchscript() -> Iterator[None]:
    """The user did not ask for TorchScript, and can do nothing about its warnings."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*(torch\.jit|TorchScript).* (deprecated|not supported)")
        warnings.simplefilter("ignore", torch.jit._trace.TracerWarning)
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """With no warnings and no logs. PyTorch's are for the author of a model, and some hold tracebacks."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def cause_of(error: BaseException) -> str:
    """In one line. TorchScript puts a traceback before the cause."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        return text.rpartition("\n")[2]
    return f"{type(error).__name__}: {' '.join(text.removeprefix('stillrun: ').split())[:400]}"
