"""Python's arithmetic on sizes, whether a graph calls it or a guard's formula holds it."""

import ast
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from stillrun._fx.builder import Builder, UnsupportedArithmeticError, Value
from stillrun._fx.operators import aten, call

# The primitives that take two operands of one type, by the names of Python's functions.
BINARY = {
    **{name: f"aten::{name}" for name in ("add", "sub", "mul", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: f"aten::__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")},
    **{name: f"prim::{name}" for name in ("min", "max")},
    "mod": "aten::remainder",
}
ON_BOOLS = ("eq", "ne", "and", "or", "xor")
ON_FLOATS = ("sqrt", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")

SIGNS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.Not: "not", ast.USub: "neg", ast.UAdd: "pos",
}  # fmt: skip


def compute(builder: Builder, function: str, *operands: Any) -> Value:
    """The call of a function such as `mul`, `floor` or `sym_max`."""
    name = function.strip("_").removeprefix("sym_")
    primitive, convert = builder.primitive, builder.convert
    match name, [builder.value(operand) for operand in operands if operand is not None]:
        case (("add" | "min" | "max"), [first, *rest]) if len(rest) != 1:
            return reduce(lambda a, b: compute(builder, name, a, b), rest, first)
        case _, [a, b] if name in BINARY:
            return primitive(BINARY[name], *promoted(builder, [a, b], keeps_bools=name in ON_BOOLS))
        case (("truediv" | "pow"), [a, b]):
            return primitive(f"aten::{name.removeprefix('true')}", convert(a, "float"), convert(b, "float"))
        case "integer_pow", [a, b]:
            too_large = compute(builder, "ge", compute(builder, "abs", compute(builder, "pow", a, b)), 2.0**63)
            builder.raise_if(too_large, "stillrun: a power of sizes exceeds 64 bits", OverflowError)
            return convert(call(builder, aten.pow.Tensor_Scalar, as_tensor(builder, a, torch.int64), b), "int")
        case "log2", [a]:  # A quotient of two logarithms would round.
            return convert(call(builder, aten.log2.default, as_tensor(builder, a, torch.float64)), "float")
        case _, [a] if name in ON_FLOATS:
            return primitive(f"aten::{name}", convert(a, "float"))
        case (("floor" | "ceil" | "round"), [a]):
            return convert(primitive(f"aten::{name}", a) if a.type == "float" else a, "int")
        case (("int" | "trunc" | "float"), [a]):
            return convert(a, "float" if name == "float" else "int")
        case (("neg" | "abs"), [a]):
            return primitive("aten::neg" if name == "neg" else "prim::abs", *promoted(builder, [a]))
        case "pos", [a]:
            return a
        case "not", [a]:
            return primitive("aten::__not__", convert(a, "bool"))
        case "ite", [condition, a, b]:
            choices = promoted(builder, [a, b], keeps_bools=True)
            return builder.branch(condition, lambda: choices[:1], lambda: choices[1:])[0]
    raise UnsupportedArithmeticError(
        f"stillrun: the graph calls {function} on {len(operands)} value(s), which is no operator"
    )


def promoted(builder: Builder, values: list[Value], keeps_bools: bool = False) -> list[Value]:
    kinds = {value.type for value in values}
    if kinds == {"str"} or (kinds == {"bool"} and keeps_bools):
        return values
    return [builder.convert(value, "float" if "float" in kinds else "int") for value in values]


def as_tensor(builder: Builder, number: Value, dtype: torch.dtype) -> Value:
    return call(builder, aten.scalar_tensor.default, number, dtype=dtype)


def evaluate(builder: Builder, formula: ast.expr, read: Callable[[str], Value]) -> Value:
    """`read` gives the value of a name. As in Python, what `and`, `or` and `if` do not need is not computed."""

    def of(part: ast.expr) -> Value:
        return evaluate(builder, part, read)

    match formula:
        case ast.Constant(value):
            return builder.value(value)
        case ast.Name(name):
            return read(name)
        case ast.Call(ast.Name(function), operands):
            return compute(builder, function, *map(of, operands))
        case ast.UnaryOp(sign, a) if type(sign) in SIGNS:
            return compute(builder, SIGNS[type(sign)], of(a))
        case ast.BinOp(a, sign, b) | ast.Compare(a, [sign], [b]) if type(sign) in SIGNS:
            return compute(builder, SIGNS[type(sign)], of(a), of(b))
        case ast.Compare(a, [sign, *signs], [b, *rest]) if signs:
            return of(ast.BoolOp(ast.And(), [ast.Compare(a, [sign], [b]), ast.Compare(b, signs, rest)]))
        case ast.BoolOp(sign, [first, *rest]):
            result = builder.convert(of(first), "bool")
            for part in rest:
                blocks = [lambda part=part: [builder.convert(of(part), "bool")], lambda known=result: [known]]
                (result,) = builder.branch(result, *(blocks if isinstance(sign, ast.And) else blocks[::-1]))
            return result
        case ast.IfExp(condition, a, b):
            return builder.branch(of(condition), lambda: [of(a)], lambda: [of(b)])[0]
    raise UnsupportedArithmeticError(
        f"stillrun: the export has the guard {ast.unparse(formula)}, which is no arithmetic"
    )
