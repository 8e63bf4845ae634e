"""Indexing and making tensors, in plain operators.

PyTorch does these in C++, which looks at sizes and values before any operator is called. A recording would miss that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stillrun._capture.numbers import value_of

aten = torch.ops.aten

MASKS = (torch.bool, torch.uint8)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex)


def is_usual(index: Any) -> bool:
    """Whether the functions below know it. A list of anything but numbers may stand for a tuple."""

    def is_known(item: Any) -> bool:
        if isinstance(item, Tensor):
            return item.dim() > 0 or not (item.dtype in MASKS or item.is_floating_point())
        if isinstance(item, list | tuple):
            return all(isinstance(part, int) for part in item) or (item is not index and all(map(is_known, item)))
        return item is None or item is ... or isinstance(item, slice) or type(value_of(item)) is int

    return all(map(is_known, index if isinstance(index, tuple) else [index]))


def axes_of(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in MASKS:
        return item.dim()
    return int(item is not None and item is not ...)


def viewed(x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """Applies the parts of an index that give a view. The others are left, as `aten::index` takes them."""
    items = [
        torch.tensor(item, dtype=None if item else torch.long) if isinstance(item, list | tuple) else item
        for item in (index if isinstance(index, tuple) else [index])
    ]
    skipped = x.dim() - sum(map(axes_of, items))
    if skipped < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    axis = 0
    left: list[Tensor | None] = []
    for item in items:
        if isinstance(item, int) or (isinstance(item, Tensor) and item.dim() == 0):
            x = aten.select.int(x, axis, as_bound(item))
            continue
        if item is None:
            x = x.unsqueeze(axis)
        elif isinstance(item, slice) and not (item.start is item.stop is item.step is None):
            step = 1 if item.step is None else as_bound(item.step)
            x = aten.slice.Tensor(x, axis, as_bound(item.start), as_bound(item.stop), step)
        left += [item] if isinstance(item, Tensor) else [None] * (skipped if item is ... else 1)
        axis += skipped if item is ... else max(axes_of(item), 1)
    while left and left[-1] is None:
        left.pop()
    return x, left


def as_bound(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item()
    return value if value is None or isinstance(value, int) else value.__index__()


def get_item(x: Tensor, index: Any) -> Any:
    if not is_usual(index):
        return NotImplemented
    view, left = viewed(x, index)
    return aten.index.Tensor(view, left) if left else aten.alias.default(x) if view is x else view


def set_item(x: Tensor, index: Any, value: Any) -> Any:
    if not (is_usual(index) and (is_number(value) or isinstance(value, Tensor))):
        return NotImplemented
    view, left = viewed(x, index)
    if is_number(value) and not left:
        view.fill_(value)
        return None
    value = torch.full((), value, dtype=x.dtype) if is_number(value) else value
    indices = [item for item in left if item is not None]
    made = max((1 if item.dtype in MASKS else item.dim() for item in indices), default=0)
    while value.dim() > view.dim() - sum(map(axes_of, indices)) + made and value.size(0) == 1:
        value = value[0]
    aten.index_put_.default(view, left, value) if left else view.copy_(value)
    return None


def from_data(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """For `torch.tensor` and its like, where the data holds tensors or numbers of the graph."""
    is_method = function is Tensor.new_tensor

    def make(*args: Any, **kwargs: Any) -> Any:
        owner = args[:is_method]
        data, *rest = args[is_method:] or [kwargs.pop("data")]
        if isinstance(data, Tensor) or all(
            value_of(x) is x and not isinstance(x, Tensor) for x in pytree.tree_leaves(data)
        ):
            return NotImplemented
        alike = pytree.tree_map(
            lambda x: torch.zeros((), dtype=x.dtype) if isinstance(x, Tensor) else value_of(x), data
        )
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            dtype = function(*owner, alike, *rest, **kwargs).dtype

        def stacked(part: Any) -> Tensor:
            if isinstance(part, Tensor):
                return part.reshape(()).to(dtype)
            return (
                torch.stack(list(map(stacked, part)))
                if isinstance(part, list | tuple)
                else torch.full((), part, dtype=dtype)
            )

        return stacked(data)

    return make


def branch(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def contiguous(x: Tensor, **options: Any) -> Any:
    """Python's method calls no operator if it has nothing to do, though it may for other strides."""
    return aten.contiguous.default(x, **options)


# Each gives NotImplemented to leave a call to PyTorch.
SPELLINGS: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: get_item,
    Tensor.__setitem__: set_item,
    Tensor.contiguous: contiguous,
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    Tensor.__deepcopy__: lambda x, memo: x.clone(),
    torch.ops.higher_order.cond: branch,
    **{function: from_data(function) for function in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)},
}
