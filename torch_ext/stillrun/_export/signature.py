"""The arguments and the result of an exported program, in TorchScript's types."""

import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from stillrun._export.source import Source, tuple_of, type_of
from stillrun._layout import Layout


@dataclass(frozen=True)
class Leaf:
    """A tensor or a number among the arguments."""

    argument: str
    path: tuple[Any, ...]  # pytree's keys within that argument
    variable: str
    example: Any

    @property
    def name(self) -> str:
        return self.argument + pytree.keystr(self.path)


def annotation(spec: pytree.TreeSpec, examples: Sequence[Any]) -> str | None:
    """The type of a value that nests as `spec` does and has leaves like these, if TorchScript has one."""
    if spec.is_leaf():
        return type_of(examples[0])
    kinds = [annotation(child, part) for child, part in with_leaves(spec, examples)]
    if not kinds or None in kinds:
        return None
    if spec.type is tuple:
        return f"Tuple[{', '.join(map(str, kinds))}]"
    if len(set(kinds)) > 1 or "NoneType" in str(kinds[0]):
        return None
    if spec.type is dict and all(isinstance(key, str) for key in spec.context):
        return f"Dict[str, {kinds[0]}]"
    return f"List[{kinds[0]}]" if spec.type is list else None


def with_leaves(spec: pytree.TreeSpec, leaves: Sequence[Any]) -> Iterator[tuple[pytree.TreeSpec, Sequence[Any]]]:
    start = 0
    for child in spec.children():
        yield child, leaves[start : start + child.num_leaves]
        start += child.num_leaves


class Signature:
    """Writes the code that takes the arguments apart, and that which puts the result together."""

    def __init__(self, source: Source, names: Sequence[str] | None, spec: pytree.TreeSpec, examples: Sequence[Any]):
        """`spec` is that of `(args, kwargs)`, and `names` starts with those of `args`."""
        self.source = source
        self.parameters: dict[str, str] = {}
        self.leaves: list[Leaf] = []
        self.flat_arguments: dict[str, pytree.TreeSpec | None] = {}
        self.flat_result: pytree.TreeSpec | None = None

        (positional, first), (keywords, rest) = with_leaves(spec, examples)
        self.positional = positional.num_children
        names = [*(names or [f"arg{i}" for i in range(self.positional)])[: self.positional], *keywords.context]
        parts = [*with_leaves(positional, first), *with_leaves(keywords, rest)]
        for name, (part, leaves) in zip(names, parts, strict=True):
            self.add_argument(name, part, leaves)

    def add_argument(self, name: str, spec: pytree.TreeSpec, examples: Sequence[Any]) -> None:
        is_usable = re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII) and not keyword.iskeyword(name) and name != "self"
        parameter = name if is_usable else self.source.new_name()
        kind = annotation(spec, examples)
        if kind:
            variables = self.take_apart(parameter, spec, name)
        else:
            variables = [self.source.let(f"{parameter}[{index}]") for index in range(len(examples))]
        self.parameters[parameter] = kind or f"Tuple[{', '.join(map(type_of, examples)) or '()'}]"
        self.flat_arguments[name] = None if kind else spec
        paths = [path for path, _ in pytree.tree_leaves_with_path(spec.unflatten(examples))]
        self.leaves += [Leaf(name, *fields) for fields in zip(paths, variables, examples, strict=True)]

    def take_apart(self, value: str, spec: pytree.TreeSpec, name: str) -> list[str]:
        if spec.is_leaf():
            return [value]
        text = self.source.literal
        keys = spec.context if spec.type is dict else range(spec.num_children)
        if spec.type is not tuple:
            faults = [f"_aten.len({value}) != {len(keys)}"]
            faults += [f"{text(key)} not in {value}" for key in keys if spec.type is dict]
            found = f"_aten.str(_aten.{'keys' if spec.type is dict else 'len'}({value}))"
            has, wanted = ("the keys", list(keys)) if spec.type is dict else ("length", len(keys))
            before, after = f"stillrun: input '{name}' has {has} ", f", but the model was exported for {wanted}"
            for fault in faults:
                self.source.raise_if(fault, f"{text(before)} + {found} + {text(after)}")
        return [
            leaf
            for key, child in zip(keys, spec.children(), strict=True)
            for leaf in self.take_apart(self.source.let(f"{value}[{text(key)}]"), child, f"{name}[{key!r}]")
        ]

    def result(self, spec: pytree.TreeSpec, leaves: list[str], examples: Sequence[Any]) -> str:
        if annotation(spec, examples):
            return self.put_together(spec, leaves)
        self.flat_result = spec
        return tuple_of(leaves)

    def put_together(self, spec: pytree.TreeSpec, leaves: Sequence[str]) -> str:
        if spec.is_leaf():
            return leaves[0]
        items = [self.put_together(*child) for child in with_leaves(spec, leaves)]
        if spec.type is dict:
            pairs = zip(spec.context, items, strict=True)
            return f"{{{', '.join(f'{self.source.literal(key)}: {item}' for key, item in pairs)}}}"
        return tuple_of(items) if spec.type is tuple else f"[{', '.join(items)}]"

    def layout(self) -> Layout | None:
        """None if a call can go straight to the engine."""
        is_direct = list(self.parameters) == list(self.flat_arguments) and self.positional == len(self.parameters)
        if is_direct and not any(self.flat_arguments.values()) and self.flat_result is None:
            return None
        return Layout(self.flat_arguments, self.positional, self.flat_result)
