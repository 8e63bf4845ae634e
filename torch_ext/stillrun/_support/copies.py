"""Copies of a user's module, such that running the copy leaves the module as it was."""

import copy
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stillrun import _C

# A copy shares these with its source, so nothing that they refer to matters.
SHARED = (type, types.ModuleType, types.CodeType, types.FrameType, types.BuiltinFunctionType, str, bytes, int, float)
CONTAINERS = (nn.Module, dict, list, tuple, set, types.MethodType)


def copy_module(module: nn.Module, stand_in: Callable[[Tensor], Tensor | None] = lambda _: None) -> nn.Module:
    """A deep copy, which has what `stand_in` gives in place of a tensor's copy.

    `deepcopy` alone refuses a tensor computed from parameters, and a lock or an open file, which this shares. It also
    leaves a hook's closure pointing at the source.
    """
    memo: dict[int, Any] = {}
    cells: dict[int, tuple[types.CellType, types.CellType]] = {}
    for value in reachable(module):
        if isinstance(value, Tensor):
            if (given := stand_in(value)) is not None:
                memo[id(value)] = given
            elif not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        elif isinstance(value, types.FunctionType):
            if value.__closure__:
                pairs = [cells.setdefault(id(cell), (cell, types.CellType())) for cell in value.__closure__]
                memo[id(value)] = with_closure(value, tuple(new for _, new in pairs))
        elif not can_copy(value):
            memo[id(value)] = value
    result = copy.deepcopy(module, memo)
    for old, new in cells.values():
        for contents in gc.get_referents(old):  # There are none if the variable is unbound.
            new.cell_contents = copy.deepcopy(contents, memo)
    return result


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """For a plain parameter, one that reads its memory until something writes. The source is not touched."""
    if type(tensor) is not nn.Parameter or not tensor.is_cpu or tensor.layout != torch.strided or not is_bare(tensor):
        return None
    borrowed = _C.borrow(tensor)
    result = nn.Parameter(torch._lazy_clone(borrowed), tensor.requires_grad)
    vars(result)["_lenders"] = tensor, borrowed  # A lazy clone with no other left would write in place.
    return result


def clone_with_strides(tensor: Tensor) -> Tensor:
    """`clone` closes the gaps of a slice, and so changes whether `reshape` gives a view."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not is_bare(tensor) or 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def is_bare(tensor: Tensor) -> bool:
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())


def reachable(root: object) -> Iterator[object]:
    """What a deep copy would meet, and the variables of closures."""
    seen, pending = {id(root): root}, [root]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, types.FunctionType):
            children = gc.get_referents(*value.__closure__ or ())
        elif "__getstate__" in vars(type(value)) and not isinstance(value, Tensor | nn.Module):
            children = [value.__getstate__()] if can_copy(value) else []
        else:
            children = gc.get_referents(value) if not isinstance(value, Tensor) and can_copy(value) else []
        for child in children:
            if id(child) not in seen and not isinstance(child, SHARED):
                seen[id(child)] = child
                pending.append(child)


def can_copy(value: object) -> bool:
    if isinstance(value, CONTAINERS) or hasattr(type(value), "__deepcopy__"):
        return True
    try:
        return not isinstance(value.__reduce_ex__(4), str)
    except Exception:
        return False


def with_closure(function: types.FunctionType, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    result = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    for name in ("__name__", "__qualname__", "__module__", "__annotations__"):
        setattr(result, name, getattr(function, name))
    vars(result).update(vars(function))
    return result
