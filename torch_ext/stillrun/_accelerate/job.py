"""A call, as an entry point takes it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from stillrun._capture.recording import Recording, plain_call

# The module whose `encode` or `generate` is running, if that shows its own caller nothing of the padding.
frugal_caller: ContextVar[nn.Module | None] = ContextVar("frugal_caller", default=None)


@dataclass(slots=True)
class Job:
    """What a graph is to compute: `function(forward, *arguments)`. The arguments start with `args` and `kwargs`."""

    arguments: tuple[Any, ...]
    function: Callable[..., Any] = plain_call
    label: Hashable = None  # Whatever else the function depends on.
    scratch: Sequence[Tensor] = ()  # Arguments whose writes need no undoing.
    # The user's own call, given `forward`, if the function only stands for that.
    in_eager: Callable[[Callable[..., Any]], Any] | None = None
    # Raises NeedsEagerError if the recording could be wrong in a way that one call does not show.
    vet: Callable[[Recording], None] | None = None
    # Gives a small job of the same form, which is quicker to record and to check.
    miniature: Callable[[], "Job"] | None = None
    needs_miniature: bool = False
    is_real: bool = True  # The error of rounding on a call that was made up would tell nothing.
    settings: Mapping[str, str] = field(default_factory=dict)  # unless the user has given others
    note: str = ""  # for `status`
