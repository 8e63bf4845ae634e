"""Turns one of PyTorch's OpInfo samples into a program with the operator in the middle.

The program copies its dense tensor arguments, applies the operator, and copies the results, so that operands and
results lie in planned memory. Other arguments are passed as they are, to keep their strides.
"""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

import stillrun
from eager import Args, Raised, assert_same, define, is_plain, outcome, replicate

EVERYTHING = os.environ.get("STILLRUN_OPINFO") == "all"
UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
RULES = stillrun._C.operators()


class Unfit(Exception):
    """A sample that no graph can express. The message is the reason."""


class Program(NamedTuple):
    source: str
    scripted: Any
    eager: Callable[..., Any]
    tensors: Args
    raises: bool


def literal(value: Any, tensors: list[Tensor]) -> str:
    """The source of an argument. Tensors are added to `tensors` and named by their place in it."""
    if isinstance(value, Tensor):
        if not is_plain(value) or value.device.type != "cpu":
            raise Unfit("a tensor is sparse, nested or on another device")
        tensors.append(value.detach())
        return f"t{len(tensors) - 1}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(literal(item, tensors) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return f"torch.device('{value}')"
    if type(value) in (bool, int, float, complex, str, type(None), torch.dtype, torch.layout, torch.memory_format):
        return repr(value)
    raise Unfit(f"an argument of type {type(value).__name__} has no TorchScript literal")


def aten_name(op: OpInfo) -> str:
    return (op.aten_name or op.name).removeprefix("nn.functional.").replace(".", "_")


def has_rule(op: OpInfo, in_place: bool = False) -> bool:
    return f"aten::{aten_name(op)}{'_' * in_place}" in RULES


def spread(samples: list[SampleInput], count: int) -> list[SampleInput]:
    return samples[:: max(len(samples) // count, 1)][:count]


def spellings(op: OpInfo, in_place: bool) -> list[str]:
    """The ways to call the operator that Python and TorchScript may both know, with `{}` for the first operand."""
    name = aten_name(op) + "_" * in_place
    forms = [f"torch.ops.aten.{name}({{}}, {{}})"]
    if hasattr(Tensor, name):
        forms.append(f"{{}}.{name}({{}})")
    if op.name.startswith("nn.functional.") and hasattr(F, short := op.name.removeprefix("nn.functional.")):
        forms.insert(0, f"F.{short}({{}}, {{}}{'inplace=True' * in_place})")
    return forms


def is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor).stride() == tensor.stride()


def copies(result: Any) -> str:
    if isinstance(result, Tensor):
        return "result.clone()"
    if isinstance(result, list | tuple) and result and all(isinstance(item, Tensor) for item in result):
        return f"[{', '.join(f'result[{index}].clone()' for index in range(len(result)))}]"
    return "result"


def make_program(op: OpInfo, sample: SampleInput, in_place: bool) -> Program:
    """Raises Unfit unless some spelling compiles, and TorchScript's own interpreter gives it eager's meaning."""
    tensors: list[Tensor] = []
    first = literal(sample.input, tensors)
    rest = "".join(f"{literal(value, tensors)}, " for value in sample.args)
    rest += "".join(f"{key}={literal(value, tensors)}, " for key, value in sample.kwargs.items())
    head = f"def forward({', '.join(f't{index}' for index in range(len(tensors)))}):\n"
    head += "".join(f"    t{index} = t{index}.clone()\n" for index, x in enumerate(tensors) if is_dense(x))
    args = tuple(tensors)

    def reference(first: Any, rest: Args, keywords: dict[str, Any]) -> Any:
        return (op.inplace_variant if in_place else op.op)(first, *rest, **keywords)

    expected = outcome(reference, replicate((sample.input, sample.args, sample.kwargs)), 0)
    raises = isinstance(expected, Raised)
    reason = "TorchScript has no overload for these arguments"
    for form in spellings(op, in_place):
        source = f"{head}    result = {form.format(first, rest)}\n    return {copies(expected)}\n"
        try:
            scripted, eager = define(source)
        except (RuntimeError, SyntaxError, torch.jit.frontend.FrontendError):
            continue
        try:
            want = outcome(eager, replicate(args), 0)
            assert isinstance(want, Raised) == raises
            with torch.jit.optimized_execution(False):
                assert_same(outcome(scripted, replicate(args), 0), want)
        except AssertionError:
            reason = "TorchScript's own interpreter differs from eager"
            continue
        return Program(source, scripted, eager, args, raises)
    raise Unfit(reason)


def other_shapes(tensors: Args) -> Args:
    """Shapes B: each dimension as long as the first tensor's first is cut by one. Eager may reject the result."""
    length = next((x.size(0) for x in tensors if x.dim()), 0)
    return tuple(
        x[tuple(slice(1, None) if size == length else slice(None) for size in x.shape)].clone() for x in tensors
    )
