"""The errors that other parts of the package act on. None is told from another by its message."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stillrun._support.messages import root_of


class GuardError(ValueError):
    """A graph was made for other sizes, dtypes or constants than those of this call."""


class DataGuardError(GuardError, RuntimeError):
    """A graph was made for other values inside the model. It may have run in part."""


class NeedsEagerError(Exception):
    """A call cannot run on a graph. The message is the reason, as a clause."""


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU allocator's error has no class of its own."""
    root = root_of(error)
    return isinstance(root, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(root)


@contextmanager
def naming_lack_of_memory(task: str) -> Iterator[None]:
    """Turns each way in which memory can run out into `torch.OutOfMemoryError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise torch.OutOfMemoryError(f"stillrun: cannot {task}: there is not enough memory") from root_of(error)
