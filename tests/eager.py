"""Comparison with eager mode, the reference for every test.

Two runs agree if they give the same values within rounding, the same dtypes, shapes and strides, the same writes to
arguments and the same sharing of storage, or if both raise. Results are checked after each call and again after the
last, which catches a result that a later call overwrites.
"""

import copy
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import stillrun
from stillrun._compat import torchscript as jit

Args = tuple[Any, ...]

# Relative tolerances. The absolute one is a tenth of that, times the largest finite value that eager gave.
TOLERANCE = {
    torch.float64: 1e-8,
    torch.complex128: 1e-8,
    torch.float32: 1e-3,
    torch.complex64: 1e-3,
    torch.float16: 1e-2,
    torch.bfloat16: 4e-2,
}


# Where the words of an error may differ from eager's: a pattern for those, and one for ours.
REWORDINGS = {
    "^AssertionError: Guard failed": "^GuardError: ",
    "out of (range|bounds|DATA bounds)|not in the valid range": "out of (range|bounds)",
    "^ZeroDivisionError": "^ZeroDivisionError",
    # These come from Python's side of an operator, which a script does not run.
    "Overloaded torch operator invoked from Python failed to match": "^(Runtime|Index)Error: ",
    "Input dimension should be at least": "AssertionError",
}


@dataclass(frozen=True)
class Raised:
    """The outcome of a call that failed."""

    message: str  # with the name of its class first

    def has_cause_of(self, eagers: "Raised") -> bool:
        cause = eagers.message.partition(": ")[2].strip().partition("\n")[0] or eagers.message
        as_scripted = re.sub(r"torch\.Size\((.*?)\)", r"\1", cause)
        return (
            cause in self.message
            or as_scripted in self.message
            or any(
                re.search(theirs, eagers.message) and re.search(ours, self.message)
                for theirs, ours in REWORDINGS.items()
            )
        )


class Lambda(nn.Module):
    """A function as a module, which torch.export needs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


class Observer(TorchDispatchMode):
    """Lists the operators that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.name())
        return function(*args, **(kwargs or {}))


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. A container also yields its own kind, with its length or keys."""
    if isinstance(value, dict):
        yield path, f"dict with keys {list(value)}"
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        yield path, f"{'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def replicate(value: Any, copies: dict[Any, Any] | None = None) -> Any:
    """A deep copy that keeps strides, offsets, conj and neg bits, and which tensors share storage."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if is_plain(value):
        storage = value.untyped_storage()
        key = ("storage", storage._cdata)
        if key not in copies:
            copies[key] = storage.clone()
        result = torch.empty(0, dtype=value.dtype).set_(
            copies[key], value.storage_offset(), value.shape, value.stride()
        )
        result = result.conj() if value.is_conj() else result
        result = result._neg_view() if value.is_neg() else result
    elif isinstance(value, dict):
        result = {key: replicate(item, copies) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        items = [replicate(item, copies) for item in value]
        result = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    else:
        result = copy.deepcopy(value)
    copies[id(value)] = result
    return result


def significant_strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def assert_same_values(got: Tensor, want: Tensor, path: str, floor: float) -> None:
    if want.dtype == torch.complex32:  # ATen cannot compare these.
        got, want = torch.view_as_real(got), torch.view_as_real(want)
    if torch.equal(got, want):
        return
    rtol = TOLERANCE.get(want.dtype)
    if rtol is None:
        close = got == want
    else:
        largest = want.abs().nan_to_num(0.0, 0.0, 0.0).max().item()
        close = torch.isclose(got, want, rtol, rtol / 10 * max(largest, floor), equal_nan=True)
    if not close.all():
        first = tuple((~close).nonzero()[0].tolist())
        raise AssertionError(
            f"{path}: {int((~close).sum())} of {close.numel()} values differ; "
            f"at {list(first)} got {got[first].item()}, eager gives {want[first].item()}"
        )


def assert_same_leaf(got: Any, want: Any, path: str, floor: float) -> None:
    if isinstance(want, Raised):
        assert isinstance(got, Raised), f"{path}: no error, but eager raises {want.message}"
        assert got.has_cause_of(want), f"{path}: raises {got.message}, but eager raises {want.message}"
    elif isinstance(got, Raised):
        raise AssertionError(f"{path}: eager succeeds, but the call raises {got.message}")
    elif isinstance(want, Tensor):
        assert isinstance(got, Tensor), f"{path}: got {got!r}, eager gives a tensor"
        assert got.dtype == want.dtype, f"{path}: dtype {got.dtype}, eager gives {want.dtype}"
        assert got.shape == want.shape, f"{path}: shape {list(got.shape)}, eager gives {list(want.shape)}"
        assert got.layout == want.layout, f"{path}: layout {got.layout}, eager gives {want.layout}"
        if is_plain(want):
            assert significant_strides(got) == significant_strides(want), (
                f"{path}: strides {got.stride()}, eager gives {want.stride()} for shape {list(want.shape)}"
            )
        elif want.is_quantized:
            got, want = got.dequantize(), want.dequantize()
        else:
            got, want = got.to_dense(), want.to_dense()
        assert_same_values(got, want, path, floor)
    elif isinstance(want, float) and isinstance(got, float):
        assert_same_values(torch.tensor(got), torch.tensor(want), path, floor)
    else:
        assert type(got) is type(want) and got == want, f"{path}: got {got!r}, eager gives {want!r}"


def assert_same(got: Any, want: Any, path: str = "result", floor: float = 0.0) -> None:
    """Compares nested results. `floor` is the least scale for tolerances, for results that cancel to almost zero."""
    for (where, wanted), (_, given) in zip(leaves(want, path), leaves(got, path), strict=True):
        assert_same_leaf(given, wanted, where, floor)


def storage_owners(value: Any) -> dict[str, str]:
    """For the path of each tensor that holds elements, the first path with the same storage."""
    first: dict[int, str] = {}
    return {
        path: first.setdefault(leaf.untyped_storage().data_ptr(), path)
        for path, leaf in leaves(value, "calls")
        if is_plain(leaf) and leaf.numel()
    }


def outcome(function: Callable[..., Any], args: Args, seed: int) -> Any:
    torch.default_generator.manual_seed(seed)
    try:
        with torch.no_grad():
            return function(*args)
    except Exception as error:
        return Raised(f"{type(error).__name__}: {error}")


def assert_agree(
    fast: Callable[..., Any],
    eager: Callable[..., Any],
    calls: Sequence[Args],
    *,
    may_raise: bool = False,
    floor: float = 0.0,
) -> None:
    """Makes the calls in order on both, each with its own copy of the arguments, and compares all a caller sees."""
    got, want = [], []
    for index, (ours, theirs) in enumerate(zip(replicate(list(calls)), replicate(list(calls)), strict=True)):
        want.append({"result": outcome(eager, theirs, index), "args": theirs})
        assert may_raise or not isinstance(want[-1]["result"], Raised), f"eager fails: {want[-1]['result'].message}"
        got.append({"result": outcome(fast, ours, index), "args": ours})
        assert_same(got[-1], want[-1], f"calls[{index}]", floor)
    assert_same(got[:-1], want[:-1], "after the last call, calls", floor)
    owners = storage_owners(got)
    for path, owner in storage_owners(want).items():
        assert owners[path] == owner, f"{path} has the storage of {owners[path]}, in eager that of {owner}"


def check(model: Any, calls: Sequence[Args], *, may_raise: bool = False, floor: float = 0.0, **options: Any) -> Any:
    """Compiles a module (in eval mode), a function or a pair from `define`, compares with eager, and returns it."""
    if isinstance(model, tuple):
        scripted, eager = model
    elif isinstance(model, nn.Module):
        eager = copy.deepcopy(model.eval())
        scripted = jit.script(model)
    else:
        scripted, eager = jit.script(model), model
    fast = stillrun.compile(scripted, **options)
    assert_agree(fast, eager, calls, may_raise=may_raise, floor=floor)
    return fast


def plan_of(model: Any, *signatures: Sequence[Sequence[int]], **options: Any) -> Any:
    """Checks `model` on random tensors of shapes A, B, A, and returns the report of its plan for A."""
    calls = [randn(*shapes) for shapes in (*signatures, signatures[0])]
    return check(model, calls, **options).explain(*calls[0])


def randn(*shapes: Sequence[int]) -> Args:
    return tuple(torch.randn(tuple(shape)) for shape in shapes)


def kernels(report: Any) -> list[str]:
    return [step.kernel for step in report.steps]


def define(source: str, name: str = "forward") -> tuple[Any, Callable[..., Any]]:
    """The function `name` of `source`, scripted and as plain Python."""
    scope = {"torch": torch, "Tensor": Tensor, "F": nn.functional, "List": typing.List}  # noqa: UP006
    unit = torch.jit.CompilationUnit()
    unit.define(f"{source}\n", rcb=scope.get)
    exec(source, scope)
    return getattr(unit, name), scope[name]
