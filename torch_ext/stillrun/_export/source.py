"""The TorchScript module that a translation writes: one `forward`, and the attributes that it reads."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import fx

from stillrun import _C

# TorchScript has each of these as an integer.
DTYPES: dict[object, int] = {
    dtype: int(torch.ops.prim.dtype(torch.empty(0, dtype=dtype)))
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not re.search(r"\.q|complex32", str(dtype))  # those warn when made
}
ENUMS: dict[object, int] = {
    **DTYPES,
    **{layout: code for code, layout in enumerate((torch.strided, torch.sparse_coo, torch.sparse_csr))},
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


class UnsupportedError(NotImplementedError):
    """The graph holds something that has no translation."""


class UnsupportedArithmeticError(UnsupportedError):
    """That thing is arithmetic on sizes, which an export for fixed sizes would not hold."""


class Source:
    """In its text, `_aten.name` is an operator, `_v0` a variable and `self._a0` an attribute.

    The model's own strings become attributes unless they are plain, so none is ever read as code.
    """

    def __init__(self) -> None:
        self.attributes: dict[str, tuple[object, Any]] = {}  # each with its type
        self.origin = ""  # the user's file and line for what is written next, which `explain` shows
        self._lines: list[str] = []
        self._names: dict[int, str] = {}  # of the attributes, by identity
        self._depth = 1
        self._numbers = count()

    def write(self, statement: str) -> None:
        self._lines.append("    " * self._depth + statement + (f"  # {self.origin}" if self.origin else ""))

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(f"{header}:")
        self._depth += 1
        self.write("pass")
        yield
        self._depth -= 1

    def new_name(self) -> str:
        return f"_v{next(self._numbers)}"

    def let(self, expression: str, annotation: str = "") -> str:
        name = self.new_name()
        self.write(f"{name}: {annotation} = {expression}" if annotation else f"{name} = {expression}")
        return name

    def assign(self, names: list[str], values: list[str]) -> None:
        """All at once."""
        if names:
            self.write(f"{', '.join(names)}, = {tuple_of(values)}")

    def attribute(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"_a{len(self.attributes)}")
        self.add_attribute(name, value)
        return f"self.{name}"

    def add_attribute(self, name: str, value: object, kind: Any = None) -> None:
        self.attributes[name] = value, kind or torch._C._jit_try_infer_type(value).type()

    def literal(self, value: object) -> str:
        match value:
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(ENUMS[value])
            case None | bool():
                return str(value)
            case int() if abs(value) < 2**63:
                return f"({int(value)})"
            case float() if math.isfinite(value) and str(value) != "-0.0":
                return f"({float(value)!r})"
            case str() if re.fullmatch(r"[\w .,:;'=<>%*/+()\[\]-]*", value, re.ASCII):
                return f'"{value}"'
        return self.attribute(value)

    def raise_if(self, condition: str, message: str, kind: type[Exception] = ValueError) -> None:
        """`message` is an expression, which only a failing call evaluates."""
        with self.block(f"if {condition}"):
            self.write(f'_prim.RaiseException({message}, "builtins.{kind.__name__}")')

    def compile(self, parameters: Mapping[str, str], result: str, settings: dict[str, str]) -> _C.Engine:
        """`parameters` has the type of each by name."""
        signature = ", ".join(["self", *(f"{name}: {annotation}" for name, annotation in parameters.items())])
        text = "\n".join([f"def forward({signature}):", *self._lines, f"    return {result}", ""])
        return _C.Engine.from_source(text, self.attributes, settings)


def example_of(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, fx.Node) else value


def type_of(example: object) -> str:
    """The TorchScript type of a leaf, from the value that was traced in its place."""
    kinds: dict[str, type | tuple[type, ...]] = {
        "Tensor": torch.Tensor,
        "bool": (bool, torch.SymBool),
        "int": (int, torch.SymInt),
        "float": (float, torch.SymFloat),
        "str": str,
        "NoneType": type(None),
    }
    for name, kind in kinds.items():
        if isinstance(example, kind):
            return name
    raise UnsupportedError(f"stillrun: a model cannot take or return a {type(example).__name__}")


def tuple_of(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
