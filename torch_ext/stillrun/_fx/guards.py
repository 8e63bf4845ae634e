"""The checks that a call lies within what an export recorded.

They are ordinary branches on sizes and dtypes, so planning decides them and a steady call pays nothing.
"""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from stillrun._fx.arithmetic import compute, evaluate
from stillrun._fx.builder import DTYPES, Builder, UnsupportedError, Value
from stillrun._fx.signature import Leaf, keys_in

ADVICE = ". To accept more, export it with other dynamic_shapes or examples"
DTYPE_NAMES = [{code: str(dtype) for dtype, code in DTYPES.items()}.get(code, "another dtype") for code in range(64)]


@dataclass(frozen=True)
class Quantity:
    """Something about an input that a guard can test."""

    read: Callable[[Builder], Value] = field(compare=False)
    name: str  # as it stands in a formula
    opening: str  # The words before and after its value in a message.
    closing: str = ""

    @staticmethod
    def of(leaf: Leaf, method: str = "", dimension: int | None = None) -> "Quantity":
        if not method:
            return Quantity(lambda _: leaf.value, leaf.name, f"input '{leaf.name}' is ")
        axes = [] if dimension is None else [dimension]
        return Quantity(
            lambda builder: builder.primitive(f"aten::{method}", leaf.value, *axes),
            f"{leaf.name}.{method}({''.join(map(str, axes))})",
            f"input '{leaf.name}' has {method} ",
            f" in dimension {dimension}" if axes else "",
        )


@dataclass(frozen=True)
class Guard:
    fault: str  # A formula that holds if the guard fails. `_q0` is its first quantity.
    quantities: Sequence[Quantity]
    allowed: str

    def fails(self, builder: Builder) -> Value:
        formula = ast.parse(self.fault, mode="eval").body
        return evaluate(builder, formula, lambda name: self.quantities[int(name.removeprefix("_q"))].read(builder))

    def admitting_one(self, sizes: Sequence[Quantity]) -> "Guard":
        """Another guard, if this one only keeps one of those sizes from 1."""
        is_against_one = self.fault in ("_q0 < 2", "not (_q0 > 1)", "not (_q0 != 1)") and self.quantities[0] in sizes
        return Guard("_q0 < 1", self.quantities, "at least 1") if is_against_one else self

    def enforce(self, builder: Builder) -> None:
        refuse_if(builder, self.fails(builder), self.quantities, self.allowed + ADVICE)


def refuse_if(builder: Builder, fault: Value, quantities: Sequence[Quantity], allowed: str) -> None:
    def message() -> list[Any]:
        facts = [part for one in quantities for part in (" and ", one.opening, one.read(builder), one.closing)]
        return ["stillrun: ", *(facts[1:] or ["the inputs are wrong"]), f", but the model was exported for {allowed}"]

    builder.raise_if(fault, message)


def all_hold(builder: Builder, guards: Sequence[Guard]) -> Value:
    """A guard is not tested once an earlier one has failed, since it may divide by what that has ruled out."""
    holds = builder.value(True)
    for guard in guards:
        (holds,) = builder.branch(
            holds,
            lambda guard=guard: [compute(builder, "not", guard.fails(builder))],  # type: ignore[misc]
            lambda: [False],
        )
    return holds


def count_failures(builder: Builder, guards: Sequence[Guard]) -> Value:
    """How far a call is from an export. Exports differ in which sizes are 1, so a guard on that outweighs the rest."""
    weights = [1000 if re.search(r"(!=|==) 1\)?$", guard.fault) else 1 for guard in guards]
    failures = (compute(builder, "mul", guard.fails(builder), w) for guard, w in zip(guards, weights, strict=True))
    return compute(builder, "add", 0, *failures)


def check_kind(builder: Builder, leaf: Leaf) -> None:
    """A tensor has its dtype and rank, and a constant its value."""
    example, itself = leaf.example, Quantity.of(leaf)
    if isinstance(example, torch.Tensor):
        code = builder.primitive("prim::dtype", leaf.value)
        dtype = Quantity(lambda _: builder.primitive("aten::__getitem__", DTYPE_NAMES, code), "", itself.opening)
        refuse_if(builder, compute(builder, "ne", code, example.dtype), [dtype], str(example.dtype))
        rank = Quantity(Quantity.of(leaf, "dim").read, "", f"input '{leaf.name}' has ", " dimension(s)")
        refuse_if(builder, compute(builder, "ne", rank.read(builder), example.dim()), [rank], str(example.dim()))
    elif isinstance(example, float) and math.isnan(example):
        refuse_if(builder, compute(builder, "eq", leaf.value, leaf.value), [itself], "nan")
    elif isinstance(example, float) and example == 0:  # Its sign can reach a result.
        refuse_if(builder, compute(builder, "ne", leaf.value, example), [itself], repr(example))
        sign = builder.primitive("aten::copysign", 1.0, leaf.value)
        message = f"stillrun: {itself.opening}{-example}, but the model was exported for {example}"
        builder.raise_if(compute(builder, "ne", sign, math.copysign(1, example)), message)
    elif not isinstance(example, torch.SymInt | None):
        refuse_if(builder, compute(builder, "ne", leaf.value, example), [itself], repr(example))


@dataclass
class SizeGuards:
    """Finds the guards of one export, in an order in which each may rely on those before it."""

    leaves: Sequence[Leaf]
    ranges: Mapping[Any, Any]
    least: int | None  # of any dynamic size. If None, a recorded minimum of 2 is none, as for PyTorch.
    known: dict[sympy.Expr, Quantity] = field(default_factory=dict)

    def find(self, formulas: Sequence[str], not_one: Sequence[sympy.Expr]) -> Iterator[Guard]:
        for leaf in self.leaves:
            if isinstance(leaf.example, torch.Tensor):
                for dimension, size in enumerate(leaf.example.shape):
                    yield from self.on_size(Quantity.of(leaf, "size", dimension), size)
            elif isinstance(leaf.example, torch.SymInt):
                yield from self.on_size(Quantity.of(leaf), leaf.example)
        for expression, quantity in list(self.known.items()):
            if not expression.is_Symbol:
                yield from self.on_derived(expression, quantity)
        yield from map(self.on_formula, formulas)
        for size in not_one:
            if size.free_symbols and size.free_symbols <= self.known.keys():  # One that depends on data is the graph's.
                yield self.on_formula(f"{PythonPrinter().doprint(size)} != 1")

    def on_size(self, quantity: Quantity, size: int | torch.SymInt) -> Iterator[Guard]:
        expression = sympy.sympify(size.node.expr if isinstance(size, torch.SymInt) else size)
        if expression.is_number:
            yield Guard(f"_q0 != {expression}", [quantity], f"exactly {expression}")
        elif other := self.known.get(expression):
            yield Guard("_q0 != _q1", [quantity, other], "equal sizes there")
        else:
            self.known[expression] = quantity
            yield from self.on_range(self.ranges[expression], quantity) if expression in self.ranges else ()

    def on_range(self, bounds: Any, quantity: Quantity) -> Iterator[Guard]:
        low, high = float(bounds.lower), float(bounds.upper)
        low = (low if low > 2 else -math.inf) if self.least is None else max(low, self.least)
        if low > -math.inf:
            yield Guard(f"_q0 < {int(low)}", [quantity], f"at least {int(low)}")
        if high < 2**62:
            yield Guard(f"_q0 > {int(high)}", [quantity], f"at most {int(high)}")

    def on_derived(self, expression: sympy.Expr, quantity: Quantity) -> Iterator[Guard]:
        """For a size such as `2 * n + 1`. If no input has size `n`, the first such size defines it."""
        unknown = expression.free_symbols - self.known.keys()
        if not unknown:
            yield self.on_formula(f"size == {PythonPrinter().doprint(expression)}", size=quantity)
            return
        symbol = unknown.pop()
        offset, factor = expression.subs(symbol, 0), expression.coeff(symbol)
        if not (offset.is_Integer and factor.is_Integer and expression == factor * symbol + offset):
            return  # It is a result of the formulas, which are checked.
        form = f"a multiple of {factor}" + (f", plus {offset}" if offset else "")
        yield Guard(f"(_q0 - {offset}) % {factor} != 0", [quantity], form)
        solved = ast.parse(f"(size - {offset}) // {factor}", mode="eval").body
        self.known[symbol] = Quantity(
            lambda builder: evaluate(builder, solved, lambda _: quantity.read(builder)),
            f"(({quantity.name} - {offset}) // {factor})",
            f"{quantity.name} is {factor} * ",
            f" + {offset}",
        )

    def on_formula(self, formula: str, **names: Quantity) -> Guard:
        reader = FormulaReader(self.leaves, {str(symbol): one for symbol, one in self.known.items()} | names)
        template = ast.unparse(reader.visit(ast.parse(formula.strip(), mode="eval")))
        quantities = list(reader.quantities)
        return Guard(
            f"not ({template})", quantities, re.sub(r"\b_q(\d+)", lambda q: quantities[int(q[1])].name, template)
        )


class FormulaReader(ast.NodeTransformer):
    """Turns a guard such as `L['x'].size()[0] % 2 == 0` into `_q0 % 2 == 0`."""

    def __init__(self, leaves: Sequence[Leaf], symbols: Mapping[str, Quantity]) -> None:
        self.leaves, self.symbols = leaves, symbols
        self.quantities: dict[Quantity, int] = {}

    def refer_to(self, quantity: Quantity) -> ast.expr:
        return ast.Name(f"_q{self.quantities.setdefault(quantity, len(self.quantities))}")

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(owner, "size" | "stride" as method)), ast.Constant(int(axis))):
                return self.refer_to(Quantity.of(self.leaf(owner), method, axis))
            case ast.Call(ast.Attribute(owner, "storage_offset")):
                return self.refer_to(Quantity.of(self.leaf(owner), "storage_offset"))
            case ast.Call(ast.Name(function) | ast.Attribute(_, function), operands):
                return ast.Call(
                    ast.Name(function.lstrip("_").removeprefix("sym_")), list(map(self.visit, operands)), []
                )
            case ast.Name(symbol) if symbol in self.symbols:
                return self.refer_to(self.symbols[symbol])
            case ast.Name() | ast.Subscript() | ast.Attribute() | ast.Call():
                return self.refer_to(Quantity.of(self.leaf(node)))
        return self.generic_visit(node)

    def leaf(self, node: ast.AST) -> Leaf:
        """PyTorch names an input as the model's own `forward` does, so it may start with a `*args` or a `**kwargs`."""
        keys = keys_of(node)
        if keys[:1] == ["flat_args"] and len(keys) == 2:
            return self.leaves[int(keys[1])]
        by_keys = {(leaf.argument, *keys_in(leaf.path)): leaf for leaf in self.leaves}
        for spelling in (keys, ["_".join(map(str, keys[:2])), *keys[2:]], keys[1:]):
            if found := by_keys.get(tuple(spelling)):
                return found
        raise UnsupportedError(f"stillrun: the export has a guard on {ast.unparse(node)}, which is none of its inputs")


def keys_of(node: ast.AST) -> list[Any]:
    """Those of `L['x'][0].field` are 'x', 0 and 'field'."""
    match node:
        case ast.Subscript(owner, ast.Constant(key)) | ast.Attribute(owner, key):
            return [*keys_of(owner), key]
    return []
