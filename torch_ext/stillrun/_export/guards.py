"""Writes the checks that a call lies within what an export recorded.

They are ordinary branches on sizes and dtypes, so planning decides them and a steady call pays nothing.
"""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from stillrun._export.operators import arithmetic
from stillrun._export.signature import Leaf, keys_in
from stillrun._export.source import DTYPES, Source, UnsupportedError

ADVICE = ". To accept more, export it with other dynamic_shapes or examples"


@dataclass(frozen=True)
class Quantity:
    """Something about an input that a guard can test."""

    code: str
    name: str  # as it stands in a formula
    opening: str  # The words before and after its value in a message.
    closing: str = ""

    @staticmethod
    def of(leaf: Leaf, method: str = "", dimension: int | None = None) -> "Quantity":
        if not method:
            return Quantity(leaf.variable, leaf.name, f"input '{leaf.name}' is ")
        index, closing = ("", "") if dimension is None else (str(dimension), f" in dimension {dimension}")
        call = f".{method}({index})"
        return Quantity(leaf.variable + call, leaf.name + call, f"input '{leaf.name}' has {method} ", closing)


def refuse_if(source: Source, fault: str, quantities: Sequence[Quantity], allowed: str) -> None:
    text = source.literal
    facts = [f"{text(one.opening)} + _aten.str({one.code}) + {text(one.closing)}" for one in quantities]
    found = ' + " and " + '.join(facts) or text("the inputs are wrong")
    source.raise_if(fault, f'"stillrun: " + {found} + {text(f", but the model was exported for {allowed}")}')


def check_kinds(source: Source, leaves: Sequence[Leaf]) -> None:
    """Each tensor has its dtype and rank, and each constant its value."""
    names = {code: str(dtype) for dtype, code in DTYPES.items()}
    dtype_names = source.attribute([names.get(code, "another dtype") for code in range(64)])
    for leaf in leaves:
        example, variable = leaf.example, leaf.variable
        if isinstance(example, torch.Tensor):
            dtype = Quantity(f"{dtype_names}[_prim.dtype({variable})]", "", f"input '{leaf.name}' is ")
            refuse_if(source, f"_prim.dtype({variable}) != {DTYPES[example.dtype]}", [dtype], str(example.dtype))
            rank = Quantity(f"{variable}.dim()", "", f"input '{leaf.name}' has ", " dimension(s)")
            refuse_if(source, f"{rank.code} != {example.dim()}", [rank], str(example.dim()))
        elif isinstance(example, float) and math.isnan(example):
            refuse_if(source, f"{variable} == {variable}", [Quantity.of(leaf)], "nan")
        elif not isinstance(example, torch.SymInt | None):
            refuse_if(source, f"{variable} != {source.literal(example)}", [Quantity.of(leaf)], repr(example))


@dataclass
class SizeGuards:
    source: Source
    leaves: Sequence[Leaf]
    ranges: Mapping[Any, Any]
    least: int | None  # of any dynamic size. If None, a recorded minimum of 2 is none, as for PyTorch.
    note_fault: Callable[[str], None] | None  # Writes what a guard that fails does, in place of raising.
    known: dict[sympy.Expr, Quantity] = field(default_factory=dict)

    def write(self, formulas: Sequence[str]) -> None:
        for leaf in self.leaves:
            if isinstance(leaf.example, torch.Tensor):
                for dimension, size in enumerate(leaf.example.shape):
                    self.check_size(Quantity.of(leaf, "size", dimension), size)
            elif isinstance(leaf.example, torch.SymInt):
                self.check_size(Quantity.of(leaf), leaf.example)
        for expression, quantity in list(self.known.items()):
            if not expression.is_Symbol:
                self.check_derived(expression, quantity)
        for formula in formulas:
            self.check_formula(formula)

    def refuse_if(self, fault: str, quantities: Sequence[Quantity], allowed: str) -> None:
        if self.note_fault:
            self.note_fault(fault)
        else:
            refuse_if(self.source, fault, quantities, allowed + ADVICE)

    def check_size(self, quantity: Quantity, size: int | torch.SymInt) -> None:
        expression = sympy.sympify(size.node.expr if isinstance(size, torch.SymInt) else size)
        if expression.is_number:
            self.refuse_if(f"{quantity.code} != {expression}", [quantity], f"exactly {expression}")
        elif other := self.known.get(expression):
            self.refuse_if(f"{quantity.code} != {other.code}", [quantity, other], "equal sizes there")
        else:
            self.known[expression] = quantity
            self.check_range(expression, quantity)

    def check_range(self, expression: sympy.Expr, quantity: Quantity) -> None:
        if expression not in self.ranges:
            return
        low, high = (float(bound) for bound in (self.ranges[expression].lower, self.ranges[expression].upper))
        low = (low if low > 2 else -math.inf) if self.least is None else max(low, self.least)
        if low > -math.inf:
            self.refuse_if(f"{quantity.code} < {int(low)}", [quantity], f"at least {int(low)}")
        if high < 2**62:
            self.refuse_if(f"{quantity.code} > {int(high)}", [quantity], f"at most {int(high)}")

    def check_derived(self, expression: sympy.Expr, quantity: Quantity) -> None:
        """For a size such as `2 * n + 1`. If no input has size `n`, the first such size defines it."""
        unknown = expression.free_symbols - self.known.keys()
        if not unknown:
            self.check_formula(f"size == {PythonPrinter().doprint(expression)}", size=quantity)
            return
        symbol = unknown.pop()
        offset, factor = expression.subs(symbol, 0), expression.coeff(symbol)
        if not (offset.is_Integer and factor.is_Integer and expression == factor * symbol + offset):
            return  # It is a result of the formulas, which are checked.
        form = f"a multiple of {factor}" + (f", plus {offset}" if offset else "")
        self.refuse_if(f"({quantity.code} - {offset}) % {factor} != 0", [quantity], form)
        self.known[symbol] = Quantity(
            f"(({quantity.code} - {offset}) // {factor})",
            f"(({quantity.name} - {offset}) // {factor})",
            f"{quantity.name} is {factor} * ",
            f" + {offset}",
        )

    def check_not_one(self, expression: sympy.Expr) -> None:
        """A size that depends on data is left to the graph."""
        if expression.free_symbols and expression.free_symbols <= self.known.keys():
            self.check_formula(f"{PythonPrinter().doprint(expression)} != 1")

    def check_formula(self, formula: str, **names: Quantity) -> None:
        reader = FormulaReader(self.leaves, {str(symbol): one for symbol, one in self.known.items()} | names)
        template = ast.unparse(reader.visit(ast.parse(formula.strip(), mode="eval")))
        quantities = list(reader.quantities)

        def spelled(part: str) -> str:
            return re.sub(r"\b_q(\d+)", lambda match: getattr(quantities[int(match[1])], part), template)

        self.refuse_if(f"not ({spelled('code')})", quantities, re.sub(r"\b_(aten|prim)\.", "", spelled("name")))


class FormulaReader(ast.NodeTransformer):
    """Turns a guard such as `L['x'].size()[0] % 2 == 0` into TorchScript, with `_q0` for its first quantity."""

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
                values = [f"({ast.unparse(self.visit(operand))})" for operand in operands]
                return ast.parse(arithmetic(function, values), mode="eval").body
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
