"""Calls an overload with its arguments as Python's bindings take them. A program converts nothing by itself."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from stillrun._fx.builder import Builder, Value

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)

NUMBERS = ("bool", "int", "float", "complex", "number")


def call(builder: Builder, op: OpOverload, /, *args: Any, **kwargs: Any) -> Value:
    """For an operator with one result."""
    names = [argument.name for argument in op._schema.arguments]
    (result,) = call_by_name(builder, op, dict(zip(names, args, strict=False)) | kwargs)
    return result


def call_by_name(
    builder: Builder, op: OpOverload, given: Mapping[str, Any], dtype: torch.dtype | None = None
) -> list[Value]:
    """`dtype` is that of the result, if it is one tensor."""
    arguments: list[Any] = op._schema.arguments
    operands = [given.get(argument.name, argument.default_value) for argument in arguments]
    numbers = [i for i, one in enumerate(arguments) if str(one.type) == "Tensor" and is_number(operands[i])]
    if sibling := taking_numbers(op, tuple(i for i in numbers if i > 0)):
        op, arguments, numbers = sibling, sibling._schema.arguments, [i for i in numbers if i == 0]
    for i in numbers:
        operands[i] = call(builder, aten.scalar_tensor.default, operands[i], dtype=dtype)

    values = [convert(builder, x, one.type, one.N) for x, one in zip(operands, arguments, strict=True)]
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    results = builder.call(f"{op._schema.name}.{op._overloadname}" if is_dispatched else op._schema.name, *values)
    # TorchScript, in which a program may be saved, has no bool among its numbers. An integer may change the dtype.
    takes_bool = any(
        is_number(x) and builder.value(x).type == "bool" != value.type
        for x, value in zip(operands, values, strict=True)
    )
    if takes_bool and dtype is not None and not op._schema.is_mutable:
        return [call(builder, aten.to.dtype, results[0], dtype)]
    return results


def is_number(operand: Any) -> bool:
    return isinstance(operand, int | float | complex) or (isinstance(operand, Value) and operand.type in NUMBERS)


@cache
def taking_numbers(op: OpOverload, places: tuple[int, ...]) -> OpOverload | None:
    """The overload that has a number for each of the tensors at those places."""
    wanted = ["number" if i in places else str(one.type) for i, one in enumerate(op._schema.arguments)]
    for name in op.overloadpacket.overloads() if places else []:
        sibling: OpOverload = getattr(op.overloadpacket, name)
        types = [str(one.type) for one in sibling._schema.arguments]
        if types == wanted and torch._C._dispatch_has_kernel(sibling.name()):
            return sibling
    return None


def convert(builder: Builder, operand: Any, wanted: Any, length: int | None = None) -> Value:
    """`length` is that of a list which one number may stand for."""
    wanted = wanted.getElementType() if isinstance(wanted, torch._C.OptionalType) else wanted
    kind = wanted.annotation_str
    if operand is None:
        return builder.value(None)
    if isinstance(wanted, torch._C.ListType) and is_number(operand):
        operand = [operand] * (length or 1)
    if isinstance(operand, list | tuple):
        element = wanted.getElementType()
        return builder.list_of(element.annotation_str, [convert(builder, item, element) for item in operand])
    value = builder.value(torch.device(operand) if kind == "Device" and isinstance(operand, str) else operand)
    if kind == "number" and value.type == "Tensor":
        return builder.primitive("aten::ScalarImplicit", value)
    if kind == "number" and value.type == "bool":
        kind = "int"
    if kind in ("int", "float", "bool") and value.type in (*NUMBERS, "Tensor"):
        return builder.convert(operand, kind)
    return value
