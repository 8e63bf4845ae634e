"""What `status` tells."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from stillrun import _C
from stillrun._model import Model


@dataclass(frozen=True, eq=False)
class Graph:
    """One kind of call that runs on stillrun."""

    module: str
    call: str
    model: Model = field(repr=False)  # It takes one tuple: the tensors of the call, and those of its cache.
    _examples: list[tuple[str, list[int]]] = field(repr=False)

    def example(self) -> tuple[Tensor, ...]:
        """Zeros, in the dtypes and sizes that it was captured with."""
        return tuple(torch.zeros(shape, dtype=getattr(torch, dtype)) for dtype, shape in self._examples)

    def explain(self) -> _C.Report:
        """Tell what a call on the example does."""
        return self.model.explain(self.example())


@dataclass(frozen=True)
class EagerCalls:
    """How many calls of a module have run in eager for one reason."""

    module: str
    reason: str
    calls: int


@dataclass(frozen=True)
class Status:
    """Which calls of an accelerated object run on stillrun, and why the others do not."""

    graphs: list[Graph]
    eager: list[EagerCalls]

    def __str__(self) -> str:
        lines = [f"{graph.module}({graph.call}) runs on stillrun" for graph in self.graphs]
        lines += [f"{one.module} ran {one.calls} call(s) in eager: {one.reason}" for one in self.eager]
        return "\n".join(lines) or "Nothing has been called yet."
