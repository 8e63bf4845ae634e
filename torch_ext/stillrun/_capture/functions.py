"""Sees each function of PyTorch that a recorded call uses, since not all that reads a tensor is an operator."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree

from stillrun import _C
from stillrun._capture.journal import Journal
from stillrun._capture.numbers import fixed
from stillrun._capture.recorder import Recorder
from stillrun._capture.spelled_out import SPELLINGS
from stillrun._compat.dispatch import operators_through

aten = torch.ops.aten

# These tell only what is the same for all the calls of a graph. So does any that starts with "is_" or "_is_".
FACTS = {
    *("dim", "ndim", "ndimension", "dtype", "device", "get_device", "layout", "type", "element_size", "itemsize"),
    *("requires_grad", "grad", "grad_fn", "names", "has_names", "result_type", "_has_compatible_shallow_copy_type"),
}

COMMONEST_FACTS = {Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim"))}

AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality

# A longer list is taken whole, with a guard on its values.
MOST_LISTED = 32


class Functions(TorchFunctionMode):
    """Whatever looks at a tensor becomes a number of the graph, a guard, or a reason to run in eager."""

    def __init__(self, journal: Journal, shows_numbers: bool) -> None:
        """Without `shows_numbers`, the model sees plain sizes, and the graph depends on each that it reads."""
        self.recorder, self.journal = Recorder(journal, self.enter_subclass), journal
        self.shown: Callable[[Any], Any] = (lambda number: number) if shows_numbers else fixed
        self.entered: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under a transform of torch.func the operators are others, on sizes that it has read.
        if func in COMMONEST_FACTS or torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)
        if reader := READERS.get(func):
            return _C.unprofiled(lambda: reader(self, *args, **kwargs))
        if any(has_own_functions(kind) for kind in types):
            return NotImplemented  # The subclass goes first, and calls again.
        if spelling := SPELLINGS.get(func):
            with self:
                if (result := spelling(*args, **kwargs)) is not NotImplemented:
                    return result
            self.recorder.fix_sizes(pytree.tree_leaves(args))
        elif isinstance(func, FunctionType) and func is not self.entered:
            return self.enter(func, types, args, kwargs)
        elif isinstance(func, HigherOrderOperator):
            self.journal.refuse(f"it uses {func.name()}, which only stillrun.compile can capture")
        return _C.unprofiled(self.call, func, args, kwargs)

    def enter(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """A function in Python reads sizes as the model does. It may call one in C++ that has its own name."""
        outer, self.entered = self.entered, func
        try:
            with self:
                return redispatch_function(func, types, args, kwargs)
        finally:
            self.entered = outer

    def enter_subclass(self, kind: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
        with (
            torch._C._EnableTorchFunction(),
            torch._C.DisableTorchFunctionSubclass(),
            self,
            operators_through(self.recorder.run),
        ):
            return kind.__torch_dispatch__(op, (kind,), args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A function of C++ is known by its operators. Usually it passes its arguments on to just one."""
        recorder = self.recorder
        if func.__name__ == "__set__" and func.__self__.__name__ != "requires_grad":
            self.journal.refuse(f"it assigns a tensor's {func.__self__.__name__}, which a graph cannot follow")
        before, outer = recorder.operators, recorder.is_in_function
        recorder.is_in_function = torch._C._dispatch_tls_is_dispatch_key_excluded(AUTOGRAD)  # which takes them apart
        try:
            result = func(*args, **kwargs)
        finally:
            recorder.is_in_function = outer
        if recorder.operators > before + 1:
            recorder.fix_sizes([*args, *kwargs.values()])
        is_explained = recorder.operators > before and isinstance(result, tuple | list | int | float | None)
        if not (is_explained or isinstance(result, Tensor)):
            name = getattr(func.__self__ if func.__name__ in ("__get__", "__set__") else func, "__name__", "")
            is_fact = name in FACTS or name.startswith(("is_", "_is_"))
            if not is_fact and any(isinstance(x, Tensor) for x in pytree.tree_leaves((args, kwargs))):
                self.journal.refuse(f"it uses a tensor's {name}, which a graph cannot follow")
        return result

    def along_axes(self, op: OpOverload, x: Tensor, values: Any, dim: Any) -> Any:
        if dim is None:
            return [self.shown(self.recorder.ask(op, x, value, axis)) for axis, value in enumerate(values)]
        return self.shown(self.recorder.ask(op, x, values[dim], dim % len(values)))

    def size(self, x: Tensor, dim: Any = None) -> Any:
        sizes = self.along_axes(aten.sym_size.int, x, x.shape, fixed(dim))
        return torch.Size(sizes) if dim is None else sizes

    def stride(self, x: Tensor, dim: Any = None) -> Any:
        strides = self.along_axes(aten.sym_stride.int, x, x.stride(), fixed(dim))
        return tuple(strides) if dim is None else strides

    def numel(self, input: Tensor) -> Any:
        return self.shown(self.recorder.ask(aten.sym_numel.default, input, input.numel()))

    def storage_offset(self, x: Tensor) -> Any:
        return self.shown(self.recorder.ask(aten.sym_storage_offset.default, x, int(x.storage_offset())))

    def is_contiguous(self, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        answer = x.is_contiguous(memory_format=memory_format)
        if not self.recorder.is_weight(x):
            self.recorder.read(aten.sym_is_contiguous.default, answer, x, memory_format).fixed()
        return answer

    def unfold(self, x: Tensor, dimension: Any, size: Any, step: Any) -> Any:
        """The dispatcher would fix the size, since the operator's schema takes a plain number."""
        if type(x) is not Tensor:
            return self.call(Tensor.unfold, [x, dimension, size, step], {})
        with torch._C._DisableTorchDispatch():
            return self.recorder.add(aten.unfold.default, (x, fixed(dimension), size, fixed(step)), {})

    def item(self, x: Tensor) -> Any:
        with torch._C._DisableTorchDispatch():
            value = x.item() if type(x) in (Tensor, torch.nn.Parameter) else None
        if not isinstance(value, int | float):
            return self.call(Tensor.item, [x], {})
        return self.shown(self.recorder.read(aten.item.default, value, x).shown())

    def tolist(self, x: Tensor) -> Any:
        self.recorder.fix_sizes([x])
        if x.numel() > MOST_LISTED:
            with torch._C._DisableTorchDispatch():
                values, listed = self.journal.hold(x.clone()), x.tolist()
            self.call(torch.equal, [x, values], {})
            return listed
        return [self.tolist(row) for row in self.call(Tensor.unbind, [x], {})] if x.dim() else self.item(x)

    def text(self, x: Tensor, **_: object) -> Any:
        self.journal.refuse("it prints a tensor")


def has_own_functions(kind: type[Tensor]) -> bool:
    return kind is not Tensor and getattr(kind.__torch_function__, "__func__", None) not in (None, PLAIN_FUNCTIONS)


PLAIN_FUNCTIONS = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]

READERS: dict[Any, Callable[..., Any]] = {
    Tensor.shape.__get__: Functions.size,  # type: ignore[attr-defined]
    Tensor.nbytes.__get__: lambda self, x: self.numel(x) * x.itemsize,  # type: ignore[attr-defined]
    Tensor.size: Functions.size,
    Tensor.stride: Functions.stride,
    Tensor.numel: Functions.numel,
    Tensor.nelement: Functions.numel,
    torch.numel: Functions.numel,
    Tensor.storage_offset: Functions.storage_offset,
    Tensor.is_contiguous: Functions.is_contiguous,
    Tensor.unfold: Functions.unfold,
    Tensor.item: Functions.item,
    Tensor.tolist: Functions.tolist,
    Tensor.__repr__: Functions.text,
    Tensor.__bool__: lambda self, x: bool(self.item(x)),
    Tensor.__int__: lambda self, x: int(self.item(x)),
    Tensor.__float__: lambda self, x: float(self.item(x)),
    Tensor.__index__: lambda self, x: self.item(x).__index__(),
}
