"""Puts the errors of PyTorch in words that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def naming_lack_of_memory(name: str) -> Iterator[None]:
    """For loading a file of that name. The CPU allocator's error has no class of its own."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not isinstance(root_of(error), MemoryError) and "DefaultCPUAllocator" not in str(root_of(error)):
            raise
        raise torch.OutOfMemoryError(f"stillrun: cannot load {name}: there is not enough memory") from root_of(error)


def root_of(error: BaseException) -> BaseException:
    return root_of(error.__cause__) if error.__cause__ else error


def cause_of(error: BaseException) -> str:
    """In one line. TorchScript puts a traceback before the cause."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        return text.rpartition("\n")[2]
    return f"{type(error).__name__}: {' '.join(text.removeprefix('stillrun: ').split())[:400]}"
