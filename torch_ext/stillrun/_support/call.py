"""The arguments of one call of a model."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stillrun import _C


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(inputs: Any) -> "Call":
        """A tuple or a list has the arguments by position, a mapping by keyword, and anything else is the only one."""
        if isinstance(inputs, Call):
            return inputs
        if isinstance(inputs, Mapping):
            return Call((), dict(inputs))
        return Call(tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {})

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(tuple(self)) if isinstance(leaf, Tensor)]


def examples_of(model: object) -> list[Call]:
    """The call that an exported program has recorded, if it has. No other kind of model holds one."""
    if isinstance(model, torch.export.ExportedProgram) and model.example_inputs:
        args, kwargs = model.example_inputs
        return [Call(tuple(args), dict(kwargs))]
    return []


def outcome(model: Callable[..., Any], call: Call, generator: torch.Generator | None = None) -> dict[str, Any]:
    """The result, and what is left in the arguments.

    The model gets copies of those, and draws its random numbers from a copy of `generator`, by default the process's.
    """
    args, kwargs = copy.deepcopy(pytree.tree_map_only(Tensor, Tensor.detach, tuple(call)))
    own = (generator or torch.default_generator).clone_state()
    with torch.no_grad():
        result = _C.with_generator(own, lambda: model(*args, **kwargs))
    return {"result": result, "arguments": args, "keywords": kwargs}
