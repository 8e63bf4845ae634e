"""Tells whether a module's own code does the same for two calls."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from stillrun._capture.recording import Example, plain_call, record
from stillrun._fx.builder import example_of
from stillrun._support.call import Call


def path_of(module: nn.Module, call: Call) -> list[Any]:
    """The operators that it runs, with their results' ranks and all that they take. Raises if it has no recording."""
    with torch.no_grad():
        recording, *_ = record(Example.of(module, module.forward, plain_call, tuple(call), []), shows_numbers=True)
    graph = recording.module.graph
    places = {node: place for place, node in enumerate(x for x in graph.nodes if isinstance(example_of(x), Tensor))}

    def spelled(node: fx.Node) -> Any:
        """A tensor counts by its place, and a number by how it is computed."""
        return ("tensor", places[node]) if node in places else described(node)

    def described(node: fx.Node) -> Any:
        return node.op, None if node.op == "placeholder" else node.target, fx.map_arg((node.args, node.kwargs), spelled)

    return [*((described(node), example_of(node).dim()) for node in places), described(graph.output_node())]
