"""What any use of PyTorch's tracers must hold: they set flags and patch classes for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

from stillrun._compat.quiet import quietly


@contextmanager
def tracing() -> Iterator[None]:
    """The lock is Dynamo's own, so `torch.compile` waits too, and no two locks can be taken in opposite orders."""
    from torch._dynamo.convert_frame import compile_lock  # here, since it takes seconds to import

    with compile_lock, quietly():
        yield
