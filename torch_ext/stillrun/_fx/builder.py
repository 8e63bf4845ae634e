"""The program that a translation makes: one `forward`, and the attributes that it reads."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stillrun import _C
from stillrun._model.layout import ATTRIBUTE, NAMES, Layout
from stillrun._support.errors import GuardError
from stillrun._weights.draft import Draft

# A program has each of these as an integer.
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


@dataclass(frozen=True)
class Value:
    id: int
    type: str  # as an annotation spells it


# Adds the nodes of a block, and gives its results.
Block = Callable[[], Sequence[Any]]


class Builder:
    """Wherever it takes a value, it also takes a Python object, which becomes a constant or an attribute."""

    def __init__(self) -> None:
        self.origin = ""  # the user's file and line for what is added next, which `explain` shows
        self._program = _C.ProgramBuilder()
        self._constants: dict[str, Value] = {}
        self._attributes: dict[int, tuple[str, object]] = {}  # by identity
        self.names: dict[tuple[str, str], None] = {}  # each weight's attribute, and its name in the model
        self.specs: list[_C.QuantSpec] = []
        # With the range of their first input. The graphs of one model share those weights.
        self.dequantized: dict[Any, tuple[torch.Tensor, tuple[float, float]]] = {}

    def parameter(self, name: str, annotation: str) -> Value:
        return self._typed(self._program.parameter(name, annotation))

    def add_attribute(self, name: str, value: object, annotation: str = "") -> None:
        self._program.add_attribute(name, value, annotation)

    def value(self, thing: Any) -> Value:
        if isinstance(thing, Value):
            return thing
        if isinstance(thing, torch.dtype | torch.layout | torch.memory_format):
            thing = ENUMS[thing]
        for kind in (bool, int, float, complex, str):
            if isinstance(thing, kind):
                return self._constant(kind(thing))  # type: ignore[arg-type]
        if thing is None or isinstance(thing, torch.device):
            return self._constant(thing)
        if id(thing) not in self._attributes:
            self.add_attribute(name := f"_a{len(self._attributes)}", thing)
            self._attributes[id(thing)] = name, thing
        return self._typed(self._program.attribute(self._attributes[id(thing)][0]))

    def weight(self, thing: Any, name: str) -> Value:
        value = self.value(thing)
        self.add_name(thing, name)
        return value

    def add_name(self, thing: Any, name: str) -> None:
        """A tied weight has several."""
        if isinstance(thing, torch.Tensor) and id(thing) in self._attributes:
            self.names[self._attributes[id(thing)][0], name] = None

    def call(self, name: str, *operands: Any) -> list[Value]:
        """`name` is a primitive, as "aten::size", or an overload, as "aten::relu.default". It converts no operand."""
        try:
            return list(map(self._typed, self._program.call(name, self._ids(operands), self.origin)))
        except NotImplementedError as error:
            raise UnsupportedError(f"stillrun: the graph has no translation, since {error}") from None

    def primitive(self, name: str, *operands: Any) -> Value:
        (result,) = self.call(name, *operands)
        return result

    def convert(self, thing: Any, kind: str) -> Value:
        """A number or a tensor of one element, as an "int", a "float" or a "bool"."""
        if isinstance(thing, int | float):
            return self.value({"int": int, "float": float, "bool": bool}[kind](thing))
        value = self.value(thing)
        if (value.type, kind) == ("number", "bool"):
            value = self.convert(value, "float")
        return value if value.type == kind else self.primitive(f"aten::{kind.capitalize()}", value)

    def list_of(self, element: str, items: Sequence[Any]) -> Value:
        return self._typed(self._program.list(element, self._ids(items)))

    def tuple_of(self, items: Sequence[Any]) -> Value:
        return self.primitive("prim::TupleConstruct", *items)

    def branch(self, condition: Any, if_true: Block, if_false: Block = tuple) -> list[Value]:
        self._program.begin_branch(self.convert(condition, "bool").id)
        self._program.begin_else(self._ids(if_true()))
        return list(map(self._typed, self._program.end_branch(self._ids(if_false()))))

    def loop(
        self, trips: Any, condition: Any, carried: Sequence[Any], body: Callable[[Value, list[Value]], Sequence[Any]]
    ) -> list[Value]:
        """`body` takes the trip's number and the carried values. It gives the next condition, and then their next."""
        trip, *current = map(self._typed, self._program.begin_loop(self._ids([trips, condition, *carried])))
        return list(map(self._typed, self._program.end_loop(self._ids(body(trip, current)))))

    def raise_if(self, condition: Any, message: str | Block, kind: type[Exception] = GuardError) -> None:
        """A block gives the parts of the message, which only a failing call computes."""

        def fail() -> list[Value]:
            first, *rest = map(self.value, [message] if isinstance(message, str) else message())
            for part in rest:
                first = self.primitive(
                    "aten::add", first, part if part.type == "str" else self.primitive("aten::str", part)
                )
            return self.call("prim::RaiseException", first, f"{kind.__module__.partition('.')[0]}.{kind.__name__}")

        self.branch(condition, fail)

    def finish(self, result: Any, layout: Layout | None = None) -> Draft:
        if layout:
            self.add_attribute(ATTRIBUTE, layout.as_text())
        if self.names:
            self.add_attribute(NAMES, list(self.names), "List[Tuple[str, str]]")
        tensors = {own: thing for own, thing in self._attributes.values() if isinstance(thing, torch.Tensor)}
        names = [(name, tensors[own]) for own, name in self.names]
        return Draft(self._program.finish(self.value(result).id), layout, self.specs, tensors, names)

    def _constant(self, thing: object) -> Value:
        if (key := repr(thing)) not in self._constants:
            self._constants[key] = self._typed(self._program.constant(thing))
        return self._constants[key]

    def _typed(self, id: int) -> Value:
        return Value(id, self._program.type_of(id))

    def _ids(self, things: Sequence[Any]) -> list[int]:
        return [self.value(thing).id for thing in things]


def example_of(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, fx.Node) else value


def type_of(example: object) -> str:
    """The annotation of a leaf, from the value that was traced in its place."""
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
