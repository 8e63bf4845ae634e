"""The example that a module is exported on, and its variants."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from stillrun._fx.program import Export
from stillrun._model.layout import Conventions
from stillrun._support.call import Call
from stillrun._trees import is_literal


def in_order(module: nn.Module, example: Call, keep_order: bool) -> Call:
    """The example with as many arguments by position as the module allows, and tensors of its own.

    Export would take one tensor that is passed twice for one input.
    """
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tuple(example))
    try:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"stillrun: the examples do not fit {type(module).__name__}.forward: {error}") from None
    return Call(args, kwargs) if keep_order else Call(bound.args, bound.kwargs)


def conventions_of(module: nn.Module, example: Call) -> Conventions:
    parameters = list(inspect.signature(module.forward).parameters.values())
    later = [one.name for one in parameters[len(example.args) :] if one.kind == one.POSITIONAL_OR_KEYWORD]
    has_star = any(one.kind == one.VAR_POSITIONAL for one in parameters)
    plain = (type(None), bool, int, float, str, tuple)
    defaults = {one.name: one.default for one in parameters if type(one.default) in plain and is_literal(one.default)}
    return Conventions(() if has_star else tuple(later), defaults)


def across_size_one(example: Call, export: Export) -> Sequence[Call]:
    """The example with any of its batch and two lengths taken to size 1 or from there to 2."""
    traced = [leaf for leaf in export.input_examples() if isinstance(leaf, Tensor)]
    calls = [example]
    for axis in (0, 1):
        sizes = [
            tensor.size(axis)
            for tensor, fake in zip(example.tensors(), traced, strict=True)
            if tensor.dim() > axis and (tensor.size(axis) == 1 or isinstance(fake.size(axis), torch.SymInt))
        ]
        for size in [size for size in dict.fromkeys(sizes) if size > 0][: axis + 1]:
            calls += [resized(call, axis, size) for call in calls]
    return calls[1:]


def resized(call: Call, axis: int, size: int) -> Call:
    def resize(tensor: Tensor) -> Tensor:
        if tensor.shape[axis : axis + 1] != (size,):
            return tensor
        return torch.cat([tensor.narrow(axis, 0, 1)] * (2 if size == 1 else 1), axis)

    return Call(*pytree.tree_map_only(Tensor, resize, tuple(call)))


def ones_of(call: Call) -> set[tuple[int, int]]:
    """Each batch and length of size 1, by the tensor's place among the call's, and the axis."""
    return {(i, axis) for i, x in enumerate(call.tensors()) for axis, size in enumerate(x.shape[:2]) if size == 1}
