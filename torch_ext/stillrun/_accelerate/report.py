"""What `status` tells."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stillrun import _C
from stillrun._accelerate import graph
from stillrun._fx.builder import example_of
from stillrun._model import Model
from stillrun._weights.executable import Build


@dataclass(frozen=True, eq=False)
class Graph:
    """One kind of call that runs on stillrun."""

    module: str
    call: str
    model: Model = field(repr=False)  # It takes one tuple: the call's tensors, its cache's and the module's state.
    _example: tuple[Any, ...] = field(repr=False)

    @staticmethod
    def of(module: nn.Module, recorded: graph.Graph, build: Build) -> "Graph":
        weights = recorded.recording.module.graph.find_nodes(op="placeholder")[len(recorded.example) :]
        hollow = [example_of(weights[i]) for i in build.in_place]
        in_place = [torch.zeros((), dtype=x.dtype).expand(x.shape) for x in hollow]
        return Graph(type(module).__name__, recorded.description, build.model, (*recorded.example, *in_place))

    def example(self) -> tuple[Any, ...]:
        """An argument for the model, in the dtypes and sizes that it was captured with. It is mostly zeros."""
        return tuple(
            x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in self._example
        )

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
        lines = [f"{graph.module}({graph.call}) runs on stillrun{rounding_of(graph.model)}" for graph in self.graphs]
        lines += [f"{one.module} ran {one.calls} call(s) in eager: {one.reason}" for one in self.eager]
        return "\n".join(lines) or "Nothing has been called yet."


def rounding_of(model: Model) -> str:
    stats = model.stats()
    error = "" if stats.error is None else f", with an error of {stats.error:.2g}"
    return "" if stats.precision == "float32" else f" at {stats.precision}{error}"
