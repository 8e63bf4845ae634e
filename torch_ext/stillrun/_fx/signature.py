"""The arguments and the result of an exported program, in a program's types."""

import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import chain
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stillrun._fx.arithmetic import compute
from stillrun._fx.builder import DTYPES, Builder, Value, type_of
from stillrun._model.layout import Conventions, Layout
from stillrun._trees import Path, Tree


@dataclass(frozen=True)
class Leaf:
    """A tensor or a number among the arguments."""

    argument: str
    path: Path  # pytree's keys within that argument
    value: Value
    example: Any

    @property
    def name(self) -> str:
        return self.argument + pytree.keystr(self.path)


def annotation(spec: pytree.TreeSpec, examples: Sequence[Any]) -> str | None:
    """The type of a value that nests as `spec` does and has leaves like these, if a program has one."""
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
    """Adds the nodes that take the arguments apart, and those that put the result together."""

    def __init__(self, builder: Builder, names: Sequence[str] | None, spec: pytree.TreeSpec, examples: Sequence[Any]):
        """`spec` is that of `(args, kwargs)`, and `names` starts with those of `args`."""
        self.builder = builder
        self.parameters: list[str] = []
        self.leaves: list[Leaf] = []
        self.flat_arguments: dict[str, Tree | None] = {}
        self.flat_result: Tree | None = None

        (positional, first), (keywords, rest) = with_leaves(spec, examples)
        self.positional = positional.num_children
        names = [*(names or [f"arg{i}" for i in range(self.positional)])[: self.positional], *keywords.context]
        parts = [*with_leaves(positional, first), *with_leaves(keywords, rest)]
        for name, (part, leaves) in zip(names, parts, strict=True):
            self.add_argument(name, part, leaves)

    def add_argument(self, name: str, spec: pytree.TreeSpec, examples: Sequence[Any]) -> None:
        is_usable = re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII) and not keyword.iskeyword(name) and name != "self"
        self.parameters.append(name if is_usable else f"_v{len(self.parameters)}")
        kind = annotation(spec, examples)
        whole = self.builder.parameter(
            self.parameters[-1], kind or f"Tuple[{', '.join(map(type_of, examples)) or '()'}]"
        )
        values = self.take_apart(whole, spec, name) if kind else self.builder.call("prim::TupleUnpack", whole)
        self.flat_arguments[name] = None if kind else Tree.of(spec)
        self.leaves += [Leaf(name, *fields) for fields in zip(paths_of(spec), values, examples, strict=True)]

    def take_apart(self, whole: Value, spec: pytree.TreeSpec, name: str) -> list[Value]:
        if spec.is_leaf():
            return [whole]
        keys = spec.context if spec.type is dict else range(spec.num_children)
        if spec.type is tuple:
            items = self.builder.call("prim::TupleUnpack", whole)
        else:
            self.check_keys(whole, keys, name)
            items = [self.builder.primitive("aten::__getitem__", whole, key) for key in keys]
        parts = zip(items, spec.children(), keys, strict=True)
        return [leaf for item, child, key in parts for leaf in self.take_apart(item, child, f"{name}[{key!r}]")]

    def check_keys(self, whole: Value, keys: Sequence[Any], name: str) -> None:
        """Those of a list are a range."""
        builder = self.builder
        has, query, wanted = (
            ("length", "len", len(keys)) if isinstance(keys, range) else ("the keys", "keys", list(keys))
        )

        def message() -> list[Any]:
            found = builder.primitive(f"aten::{query}", whole)
            return [f"stillrun: input '{name}' has {has} ", found, f", but the model was exported for {wanted}"]

        builder.raise_if(compute(builder, "ne", builder.primitive("aten::len", whole), len(keys)), message)
        for key in [] if isinstance(keys, range) else keys:
            builder.raise_if(compute(builder, "not", builder.primitive("aten::__contains__", whole, key)), message)

    def result(self, spec: pytree.TreeSpec, leaves: list[Value], examples: Sequence[Any]) -> Value:
        if annotation(spec, examples):
            return self.put_together(spec, leaves)
        self.flat_result = Tree.of(spec)
        return self.builder.tuple_of(leaves)

    def put_together(self, spec: pytree.TreeSpec, leaves: Sequence[Value]) -> Value:
        if spec.is_leaf():
            return leaves[0]
        items = [self.put_together(*child) for child in with_leaves(spec, leaves)]
        if spec.type is dict:
            return self.builder.primitive("prim::DictConstruct", *chain(*zip(spec.context, items, strict=True)))
        return self.builder.tuple_of(items) if spec.type is tuple else self.builder.list_of(items[0].type, items)

    def layout(self, conventions: Conventions) -> Layout | None:
        """None if every call can go straight to the engine."""
        layout = Layout(self.flat_arguments, self.positional, self.flat_result, conventions)
        return None if layout.changes_nothing(self.parameters) and not conventions.defaults else layout

    def describe_leaves(self, result: pytree.TreeSpec, examples: Sequence[Any]) -> None:
        """For `Model::leaves` in C++."""
        arguments = [((leaf.argument, *keys_in(leaf.path)), leaf.example) for leaf in self.leaves]
        results = list(zip(map(keys_in, paths_of(result)), examples, strict=True))
        for attribute, leaves in (("_stillrun_arguments", arguments), ("_stillrun_results", results)):
            if rows := [(".".join(map(str, keys)), *dtype_and_shape(x)) for keys, x in leaves if x is not None]:
                self.builder.add_attribute(attribute, rows, "List[Tuple[str, int, List[int]]]")


def paths_of(spec: pytree.TreeSpec) -> list[Path]:
    tree = Tree.of(spec)
    return tree.paths() if tree else [()]


def keys_in(path: Path) -> tuple[Any, ...]:
    return tuple(astuple(key)[0] for key in path)


def dtype_and_shape(example: Any) -> tuple[int, list[int]]:
    if isinstance(example, torch.Tensor):
        sizes = [size.node.maybe_as_int() if isinstance(size, torch.SymInt) else size for size in example.shape]
        return DTYPES.get(example.dtype, -1), [-1 if size is None else size for size in sizes]
    dtype = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}.get(type_of(example))
    return DTYPES.get(dtype, -1), []
