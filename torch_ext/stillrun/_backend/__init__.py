"""`torch.compile(model, backend="stillrun")`. Dynamo guards each graph, so the translation has no checks of its own."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from stillrun._backend.frozen import Frozen
from stillrun._backend.program import Graph, Program
from stillrun._fx.builder import UnsupportedError
from stillrun._fx.graph import is_functorch
from stillrun._model.options import settings_of, without_precision

warned: set[str] = set()


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, **_: object
) -> Graph:
    """The options are those of `stillrun.compile`, and `freeze`, which a `precision` implies.

    A `mode` or a `name` changes nothing.
    """
    settings = settings_of({name: value for name, value in (options or {}).items() if name != "freeze"})
    try:
        check_is_inference(module)
        program = Program(module)
        unfrozen = program.translate({}).build(without_precision(settings)).forward
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].removeprefix("stillrun: ")
        if cause not in warned:
            warned.add(cause)
            warnings.warn(f"stillrun: {cause}. Such graphs run in eager mode.", stacklevel=2)
        return module.forward
    freezes = (options or {}).get("freeze") or settings.get("precision", "float32") != "float32"
    graph = Frozen(program, inputs, settings) if freezes else unfrozen
    return leaving_grad_mode(graph, module)


def check_is_inference(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if is_functorch(node.target):
            raise UnsupportedError("stillrun: a graph uses a transform of torch.func")
        for value in pytree.tree_leaves(node.meta.get("example_value")):
            if isinstance(value, Tensor) and value.grad_fn and node.op != "placeholder":
                raise UnsupportedError("stillrun: a graph needs gradients, which torch.no_grad() would turn off")
            if is_traceable_wrapper_subclass(value):
                raise UnsupportedError(f"stillrun: a graph has a tensor subclass, {type(value).__name__}")
            if isinstance(value, Tensor) and value.device.type != "cpu":
                raise UnsupportedError("stillrun: a graph has tensors that are not on the CPU")
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError("stillrun: a graph is under autocast")


def leaving_grad_mode(graph: Graph, module: fx.GraphModule) -> Graph:
    """A graph may end inside a `no_grad` block, and must leave the thread so."""
    modes = [node.args[0] for node in module.graph.nodes if node.target is torch._C._set_grad_enabled]
    if not modes or modes[-1] == torch.is_grad_enabled():
        return graph

    def call(*args: Any) -> Any:
        results = graph(*args)
        torch.set_grad_enabled(modes[-1])
        return results

    return call
