"""Runs a graph with its weights as constants."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.source import is_from_unspecialized_param_buffer_source

from stillrun._backend.program import Graph, Program, version_of


@dataclass(frozen=True)
class Snapshot:
    """A model with constant weights, and what those were, by their place among the arguments."""

    model: Graph
    buffers: dict[int, Tensor]
    versions: dict[int, int]
    statistics: dict[int, Tensor]  # copies

    def changed(self, args: Sequence[Any]) -> list[int]:
        return (
            [i for i, buffer in self.buffers.items() if args[i] is not buffer]
            + [i for i, version in self.versions.items() if args[i]._version != version]
            + [i for i, values in self.statistics.items() if not torch.equal(args[i], values)]
        )


class Frozen:
    """Dynamo hands one graph the weights of any instance of a class, so each set of parameters has its own model.

    A module has a graph for each break and each shape, and they must agree. So parameters that PyTorch knows to have
    changed are frozen again. A buffer that changes, as another graph may make it, becomes an argument.
    """

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.program = program
        weights = [
            i
            for i, node in enumerate(program.inputs)
            if i not in program.written | program.viewed
            and isinstance(inputs[i], Tensor)
            and is_from_unspecialized_param_buffer_source(node._dynamo_source)
        ]
        self.parameters = [i for i in weights if isinstance(inputs[i], nn.Parameter)]
        self.buffers = [i for i in weights if i not in self.parameters]
        self.snapshots: dict[tuple[int, ...], Snapshot] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple([id(args[i]) for i in self.parameters])
        snapshot = self.snapshots.get(key)
        if snapshot is None:
            for i in self.parameters:
                weakref.finalize(args[i], forget, weakref.ref(self), key)  # Another tensor may get its id.
        if snapshot is None or snapshot.changed(args):
            snapshot = self.snapshots[key] = self.freeze(args, snapshot)
        return snapshot.model(*args)

    def freeze(self, args: Sequence[Any], old: Snapshot | None) -> Snapshot:
        changed = old.changed(args) if old else []
        self.buffers = [i for i in self.buffers if i not in changed and version_of(args[i]) is not None]
        constants = {i: args[i] for i in self.parameters + self.buffers}
        return Snapshot(
            self.program.compile(constants),
            {i: args[i] for i in self.buffers},
            {i: weight._version for i, weight in constants.items() if version_of(weight) is not None},
            {i: args[i].clone() for i in self.buffers if i in self.program.statistics},
        )


def forget(owner: "weakref.ref[Frozen]", key: tuple[int, ...]) -> None:
    if frozen := owner():
        frozen.snapshots.pop(key, None)
