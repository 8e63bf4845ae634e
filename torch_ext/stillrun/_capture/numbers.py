"""Sizes and other numbers as a recording shows them to the model's code.

Each behaves as its value does, and remembers how it was computed. Whatever makes Python depend on the value, such as a
comparison or `range`, adds a guard to the graph. So it needs none of the symbolic reasoning that slows an export.
"""

import math
import operator
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from stillrun._fx.spellings import guard
from stillrun._support.errors import DataGuardError, GuardError

ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "and", "or", "xor", "lshift", "rshift")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Tape:
    """The graph that is being recorded, and the arithmetic and the guards in it."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.is_open = True
        self.has_sizes_from_data = False
        self.has_data_guards = False
        self.last_guard: fx.Node | None = None
        self.known: dict[tuple[Any, ...], Symbol] = {}
        self.guarded: set[tuple[Symbol, bool]] = set()

    def close(self) -> None:
        """From now on its numbers are plain ones, should the model have kept any."""
        self.is_open = False
        self.known.clear()
        self.guarded.clear()

    def add(self, target: Any, args: Any, example: Any = None, kwargs: Any = None) -> fx.Node:
        node = self.graph.create_node("call_function", target, tuple(args), kwargs, name="n")
        node.meta["val"] = example
        return node

    def symbol(self, value: Any, target: Any, *operands: Any, varies: bool = False, after: Any = None) -> "Symbol":
        """The same operation on the same operands gives the same symbol."""
        key = (target, *operands, *map(type, operands))
        if key not in self.known:
            varies = varies or any(type(operand) is Symbol and operand.varies for operand in operands)
            self.known[key] = Symbol(self, value, target, operands, varies, after)
        return self.known[key]

    def require(self, condition: "Symbol") -> Any:
        """Adds a guard that the bool has its present value, and gives that."""
        if self.is_open and (condition, condition.value) not in self.guarded:
            self.guarded.add((condition, condition.value))
            holds = condition.node if condition.value else self.add(operator.not_, [condition.node], True)
            is_on_data = condition.varies or self.has_sizes_from_data
            self.has_data_guards |= is_on_data
            self.last_guard = self.add(guard, [holds, DataGuardError if is_on_data else GuardError])
        return condition.value


class Symbol:
    """A number in the graph. It has the methods that PyTorch's C++ calls on the node of a `SymInt` or a `SymFloat`."""

    def __init__(self, tape: Tape, value: Any, target: Any, operands: Any, varies: bool, after: Any = None) -> None:
        self.tape, self.value, self.target, self.operands = tape, value, target, operands
        self.varies = varies  # with more than the sizes of the inputs
        self.after: fx.Node | None = after
        self.own_node: fx.Node | None = None

    @staticmethod
    def of(tape: Tape, node: fx.Node, value: Any) -> "Symbol":
        """For an input, or for what an operator has given."""
        symbol = Symbol(tape, value, None, (), True)
        symbol.own_node = node
        return symbol

    @property
    def node(self) -> fx.Node:
        """Most are never used, so it is added only now. A size is read before its tensor can be reshaped in place."""
        if self.own_node is None:
            args = [operand.node if type(operand) is Symbol else operand for operand in self.operands]
            self.own_node = self.tape.add(self.target, args, self.value)
            if self.after and self.after is not self.own_node.prev:
                self.after.append(self.own_node)
        return self.own_node

    def fixed(self, *_: object) -> Any:
        """The value, on which the graph depends from now on."""
        if isinstance(self.value, bool):
            return self.tape.require(self)
        if self.tape.is_open:
            self.tape.require(self.tape.symbol(True, operator.eq, self, self.value))
        return self.value

    def shown(self) -> Any:
        return self.fixed() if isinstance(self.value, bool) else (Int if self.is_int() else Float)(self)

    guard_int = guard_float = int_ = fixed

    def is_int(self) -> bool:
        return isinstance(self.value, int)

    def is_float(self) -> bool:
        return isinstance(self.value, float)

    def is_nested_int(self) -> bool:
        return False

    def maybe_as_int(self) -> Any:
        """A number that has outlived its recording is a plain one."""
        return None if self.tape.is_open else self.value

    def str(self) -> Any:
        return repr(self.value)


def node_of(value: Any) -> Any:
    """The symbol behind a symbolic number, and None for anything else."""
    return value.node if isinstance(value, torch.SymInt | torch.SymFloat) else None


def symbol_of(value: Any) -> Any:
    """Anything that is no number of an open graph stands for itself."""
    return symbol if (symbol := node_of(value)) and symbol.tape.is_open else value_of(value)


def value_of(value: Any) -> Any:
    """With no guard."""
    return symbol.value if (symbol := node_of(value)) else value


def fixed(value: Any) -> Any:
    """The value, with a guard."""
    return symbol.fixed() if (symbol := node_of(value)) else value


def apply(function: Callable[..., Any], *numbers: Any, target: Any = None) -> Any:
    """`target` is the graph's name for the function, if that is another."""
    value, operands = function(*map(value_of, numbers)), list(map(symbol_of, numbers))
    symbols = [operand for operand in operands if type(operand) is Symbol]
    is_self_evident = isinstance(value, bool) and operands[0] is operands[-1] and isinstance(numbers[0], int)
    if not symbols or is_self_evident:
        return value
    return symbols[0].tape.symbol(value, target or function, *operands).shown()


def binary(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, Tensor | str | tuple | list):
            return NotImplemented
        pair = (other, self) if is_reflected else (self, other)
        return apply(function, *pair) if type(value_of(other)) in (int, float, bool) else function(*map(fixed, pair))

    return method


def on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*map(fixed, args), **kwargs)


def whole(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: self if isinstance(self, int) else apply(function, self)


METHODS: dict[str, Any] = {
    **{f"__{name}__": binary(getattr(operator, f"__{name}__")) for name in ARITHMETIC + COMPARISONS},
    **{f"__r{name}__": binary(getattr(operator, f"__{name}__"), is_reflected=True) for name in ARITHMETIC},
    **{f"__{f.__name__}__": whole(f) for f in (math.floor, math.ceil, math.trunc)},
    **{f"__{f.__name__}__": on_value(f) for f in (hash, repr, str, format, float, complex)},
    "__neg__": lambda self: apply(operator.neg, self),
    "__abs__": lambda self: apply(abs, self),
    "__pos__": lambda self: self,
    "__bool__": lambda self: self != 0,
    "__int__": lambda self: fixed(math.trunc(self)),
    "__round__": lambda self, digits=None: whole(round)(self) if digits is None else round(fixed(self), digits),
    "__divmod__": lambda self, other: (self // other, self % other),
    "__rdivmod__": lambda self, other: (other // self, other % self),
    "__sym_max__": lambda self, other: apply(max, self, other),
    "__sym_min__": lambda self, other: apply(min, self, other),
    "__sym_float__": lambda self: apply(float, self),
    "__array__": lambda self, *args, **kwargs: sys.modules["numpy"].asarray(fixed(self), *args, **kwargs),
    "__copy__": lambda self: self,
    "__deepcopy__": lambda self, memo: self,
}

# PyTorch takes these for symbolic numbers, and `isinstance` for plain ones.
Int = type("int", (torch.SymInt,), METHODS | {"__class__": property(lambda _: int), "__index__": fixed})
Float = type("float", (torch.SymFloat,), METHODS | {"__class__": property(lambda _: float)})


def difference(a: Any, b: Any) -> Any:
    """`a - b`, without the terms that cancel."""
    terms: Counter[Any] = Counter()

    def collect(part: Any, sign: int) -> None:
        if type(part) is not Symbol:
            terms[1] += sign * part
        elif part.target in (operator.add, operator.sub):
            collect(part.operands[0], sign)
            collect(part.operands[1], sign if part.target is operator.add else -sign)
        else:
            terms[part] += sign

    collect(symbol_of(a), 1)
    collect(symbol_of(b), -1)
    return sum((term.shown() * count for term, count in terms.items() if count and type(term) is Symbol), terms[1])
