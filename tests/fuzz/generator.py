"""Builds a program statement by statement, running each in eager so that the next can depend on real shapes."""

import random
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eager import Args, replicate
from fuzz import expressions

LARGEST_VALUE = 1e3
MOST_ELEMENTS = 4000
SCOPE = {"torch": torch, "F": torch.nn.functional, "Tensor": Tensor, "List": list}


@dataclass
class Program:
    """The source of a method `forward`, the weights that it reads from `self`, and the calls to make."""

    source: str
    weights: dict[str, Tensor]
    calls: list[Args]
    options: dict[str, Any]
    mode: str  # Under which each call is first made, if any.

    def __str__(self) -> str:
        lines = [self.source, f"# options: {self.options}, mode: {self.mode!r}"]
        lines += [f"# self.{name}: {describe(weight)}" for name, weight in self.weights.items()]
        lines += [f"# call {index}: {', '.join(map(describe, args))}" for index, args in enumerate(self.calls)]
        return "\n".join(lines)


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}/{list(value.stride())}"
    return repr(value)


class Weights(dict[str, Tensor]):
    """Stands for `self` in eager."""

    __getattr__ = dict.__getitem__


def overlaps_itself(x: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True))


def is_tame(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.numel() == 0:
        return True
    return value.numel() <= MOST_ELEMENTS and (value.dtype == torch.bool or value.abs().max().item() < LARGEST_VALUE)


def exported(lines: list[str]) -> set[str]:
    """The tensors that stay in scope after `lines`: those assigned outside any block, and the result of a branch."""
    assignments = [*lines, lines[-1].strip()] if lines[0].startswith("if ") else lines
    return {match[1] for line in assignments if (match := re.match(r"(v\d+) = ", line))}


class Generator:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        torch.default_generator.manual_seed(seed)
        self.weights = Weights()
        self.values: dict[str, Any] = {}
        self.names = 0

    def choice(self, *options: Any) -> Any:
        return self.random.choice(options)

    def fresh(self, prefix: str) -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def tensor(self, fits: Callable[[Tensor], bool] = lambda _: True) -> tuple[str, Tensor]:
        """A variable, more often a recent one. Raises IndexError if none fits."""
        found = [(name, x) for name, x in self.values.items() if isinstance(x, Tensor) and fits(x)]
        return self.random.choice(found[-2:] if self.random.random() < 0.5 else found)

    def parameter(self, *sizes: int, positive: bool = False) -> str:
        name = self.fresh("w")
        weight = torch.rand(sizes) + 0.5 if positive else torch.randn(sizes)
        self.weights[name] = weight / max(weight[:1].numel(), 1) ** 0.5
        return f"self.{name}"

    def scalar(self) -> str:
        if self.random.random() < 0.2:
            return self.choice(*expressions.EXTREME_SCALARS)
        return self.choice("2", "-1", "0.5", "-1.5", "1.0", "0", "n", "gain")

    def attempt(self, draw: Callable[[], list[str]], changes_values: bool) -> list[str]:
        """The drawn lines, already run, or none if eager rejects them or their values grow wild."""
        before = self.values
        try:
            lines = draw()
            self.values = replicate(before) if changes_values else dict(before)
            exec("\n".join(lines), SCOPE | {"self": self.weights}, self.values)
            visible = before.keys() | exported(lines)
            self.values = {name: value for name, value in self.values.items() if name in visible}
            if all(is_tame(value) for name, value in self.values.items() if value is not before.get(name)):
                return lines
        except (RuntimeError, IndexError, ValueError, TypeError):
            pass
        self.values = before
        return []

    def assignment(self) -> list[str]:
        return [f"{self.fresh('v')} = {self.choice(*expressions.EXPRESSIONS)(self)}"]

    def list_edit(self) -> list[str]:
        """Two uses of one list, with an edit between."""
        name = self.fresh("items")
        start, use, edit = expressions.edited_list(self, name)
        return [f"{name} = {start}", f"{self.fresh('v')} = {use}", edit, f"{self.fresh('v')} = {use}"]

    def write(self) -> list[str]:
        line = expressions.write(self)
        target = line.replace("[", ".").partition(".")[0]
        if overlaps_itself(self.values[target]):
            raise ValueError("the order of writes to an expanded tensor is unspecified")
        return [line]

    def block(self, length: int, depth: int) -> list[str]:
        lines: list[str] = []
        for _ in range(length):
            kind = self.random.random()
            if kind < 0.06 and depth < 2:
                lines += self.attempt(lambda: self.branch(depth + 1), changes_values=True)
            elif kind < 0.14 and depth < 2:
                lines += self.attempt(lambda: self.loop(depth + 1), changes_values=True)
            elif kind < 0.32:
                lines += self.attempt(self.write, changes_values=True)
            elif kind < 0.40:
                lines += self.attempt(self.list_edit, changes_values=False)
            else:
                lines += self.attempt(self.assignment, changes_values=False)
        return lines

    def body(self, opening: list[str], closing: Callable[[], list[str]], depth: int, **bound: Any) -> list[str]:
        """An indented block, drawn on a copy of the variables. Those that it defines are not visible after it."""
        outer = self.values
        self.values = replicate(outer) | bound
        try:
            exec("\n".join(opening), dict(SCOPE), self.values)
            return [f"    {line}" for line in opening + self.block(self.choice(1, 2, 3), depth) + closing()]
        finally:
            self.values = outer

    def branch(self, depth: int) -> list[str]:
        a, _ = self.tensor()
        counters = [f"{name} % 2 == 0" for name in self.values if name.startswith("t")]
        condition = self.choice("flag", "n > 4", f"{a}.numel() > 12", f"bool({a}.sum() > 0.3)", *counters)
        result = self.fresh("v")

        def closing() -> list[str]:
            return [f"{result} = {self.tensor()[0]}"]

        return [f"if {condition}:", *self.body([], closing, depth), "else:", *self.body([], closing, depth)]

    def loop(self, depth: int) -> list[str]:
        xs, sequence = self.tensor(lambda x: x.dim() > 0 and 0 < x.size(0) < 10)
        t, row, h, g, out = (self.fresh(prefix) for prefix in "tvvvv")
        steps = self.fresh("steps")
        collect = self.choice("nothing", "append", "rows")
        start = [
            f"{h} = " + self.choice(f"{xs}[0]", f"torch.zeros_like({xs}[0])", f"{xs}[-1] * 2", self.tensor()[0]),
            f"{g} = " + self.choice(h, f"{h}.clone()"),
        ]
        if collect != "nothing":
            start.append(f"{steps}: List[Tensor] = []" if collect == "append" else f"{out} = torch.zeros_like({xs})")
        trips = self.choice(f"{xs}.size(0)", f"{xs}.size(0)", f"{xs}.size(0)", "n")
        index = self.choice(t, t, t, f"-1 - {t}") if trips != "n" else f"{t} % {xs}.size(0)"
        read = self.choice(f"{xs}[{index}]", f"{xs}[{index}]", f"{xs}.unbind(0)[{index}]")

        def closing() -> list[str]:
            carried = self.values[h]
            new, _ = self.tensor(lambda x: x.shape == carried.shape)
            lines = [
                self.choice(
                    f"{h} = ({h} * 0.5 + {new}).tanh()",
                    f"{h} = {new} * 0.5 + {row}",
                    f"{h} = {new}",
                    f"{h}, {g} = {g}, {new} - {h} * 0.5",
                    f"{h}, {g} = {new}.sin() + {t}, {h}",
                )
            ]
            if collect != "nothing":
                kept = self.choice(h, self.tensor(lambda x: x.shape == sequence.shape[1:])[0])
                lines.append(
                    f"{steps}.append({kept})" if collect == "append" else f"{out}[{index}].copy_({kept}.clone())"
                )
            return lines

        started = dict(self.values)
        exec("\n".join(start), dict(SCOPE), started)
        body = self.body([f"{row} = {read}"], closing, depth, **replicate({h: started[h], g: started[g]}), **{t: 0})
        end = [f"{out} = torch.{self.choice('stack', 'stack', 'cat')}({steps})"] if collect == "append" else []
        return [*start, f"for {t} in range({trips}):", *body, *end]

    def argument(self, sizes: list[int], dtype: torch.dtype) -> Tensor:
        def values(shape: list[int]) -> Tensor:
            return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(-3, 4, shape).to(dtype)

        layout = self.choice("plain", "plain", "plain", "plain", "permuted", "stepped") if sizes else "plain"
        if layout == "stepped":
            return values([*sizes[:-1], 2 * sizes[-1] + 1])[..., 1::2]
        if layout == "permuted":
            order = [0, 2, 3, 1] if len(sizes) == 4 else self.random.sample(range(len(sizes)), len(sizes))
            return values([sizes[d] for d in order]).permute([order.index(d) for d in range(len(sizes))])
        return values(sizes)

    def calls(self) -> list[Args]:
        """Signatures A, B, A. B has other sizes, strides and scalars, and at times a tensor passed twice."""
        sizes = {"a": self.choice(1, 2, 4, 5, 6), "b": self.choice(1, 3, 4, 7), "c": self.choice(2, 3, 8, 17, 33)}
        forms = [self.choice("ac", "ac", "abc", "abc", "abbc", "cc", "bc")]
        forms += [self.choice(forms[0], forms[0], "ac", "bc", "c", "a1", "") for _ in range(2)]
        dtypes = [torch.float32] + [
            self.choice(*[torch.float32] * 8, torch.float64, torch.int64, torch.int32, torch.bool) for _ in range(2)
        ]

        def call(sizes: dict[str, int]) -> Args:
            shapes = [[sizes.get(letter, 1) for letter in form] for form in forms]
            tensors = [self.argument(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
            return *tensors, self.choice(0, 1, 4, 5, 6), self.choice(0.25, -2.0, 1.0), self.choice(True, False)

        first, other = call(sizes), call(sizes | {"a": self.choice(0, 1, 2, 3, 4, 5, 7, 9)})
        if forms[0] == forms[1] and self.choice(True, False, False):
            other = (other[0], other[0], *other[2:])
        again = replicate(first)
        for x in again[:3]:
            x.copy_(torch.randn(x.shape) * 1.5)
        return [first, other, again]

    def program(self) -> Program:
        calls = self.calls()
        self.values = dict(zip(("x", "y", "z", "n", "gain", "flag"), replicate(calls[0]), strict=True))
        lines = self.block(self.random.randint(3, 12), depth=0)
        read = set(re.findall(r"v\d+", " ".join(line.rpartition(" = ")[2] for line in lines)))
        unread = [name for name in self.values if name.startswith("v") and name not in read]
        results = unread + [self.tensor()[0] for _ in range(self.choice(0, 0, 1) if unread else 1)]
        body = textwrap.indent("\n".join([*lines, f"return {', '.join(results)}"]), "    ")
        source = f"def forward(self, x, y, z, n: int, gain: float, flag: bool):\n{body}\n"
        used = set(re.findall(r"self\.(\w+)", source))
        weights = {name: weight for name, weight in self.weights.items() if name in used}
        options = {"linear": self.choice("auto", "auto", "blas"), "debug": self.choice(True, False)}
        return Program(
            source, weights, calls, options, self.choice("", "", "", "fake", "observed", "recorded", "function")
        )


def generate(seed: int) -> Program:
    return Generator(seed).program()
