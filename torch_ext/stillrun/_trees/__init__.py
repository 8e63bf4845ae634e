"""How the leaves of an argument or a result nest: PyTorch's pytrees, with no need for a cache to be registered."""

import ast
import pkgutil
from collections import namedtuple
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.utils import _pytree as pytree

from stillrun._compat import cache_formats
from stillrun._trees.fields import Fields

Path = tuple[Any, ...]  # of pytree's keys


def leaves_with_paths(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The children of a class that was registered with no keys go by their position."""
    if cache := cache_formats.own_format(type(value)):
        pairs = cache.split(value)[0]
    elif pytree.tree_is_leaf(value):
        yield path, value
        return
    elif (node := pytree.SUPPORTED_NODES[pytree._get_node_type(value)]).flatten_with_keys_fn:
        pairs = node.flatten_with_keys_fn(value)[0]
    else:
        pairs = [(pytree.SequenceKey(index), child) for index, child in enumerate(node.flatten_fn(value)[0])]
    for key, child in pairs:
        yield from leaves_with_paths(child, (*path, key))


def leaves(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves_with_paths(value)]


@dataclass(frozen=True)
class Tree:
    """A container. None stands for a leaf."""

    kind: Any  # `namedtuple` for any named tuple, whose class is then the context
    context: Any
    children: tuple["Tree | None", ...]

    @staticmethod
    def of(spec: pytree.TreeSpec) -> "Tree | None":
        return None if spec.is_leaf() else Tree(spec.type, spec.context, tuple(map(Tree.of, spec.children())))

    @cached_property
    def cache_format(self) -> cache_formats.Format | None:
        return cache_formats.stored_format(self.kind, self.context)

    @cached_property
    def top(self) -> pytree.TreeSpec:
        return pytree.TreeSpec(self.kind, self.context, [pytree.treespec_leaf()] * len(self.children))

    def flatten(self, value: Any) -> list[Any]:
        """Raises a ValueError if the value nests in another way."""
        if not self.cache_format:
            items = self.top.flatten_up_to(value)
        elif type(value) is self.kind and (split := self.cache_format.split(value))[1] == self.context:
            items = [item for _, item in split[0]]
        else:
            raise ValueError(f"expected a {self.kind.__name__} with the layers of the example, but got {value!r}")
        return self.leaves_in(items)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        join = self.cache_format.join if self.cache_format else pytree.SUPPORTED_NODES[self.kind].unflatten_fn
        return join(self.items_of(leaves), self.context)

    def leaves_in(self, items: list[Any]) -> list[Any]:
        pairs = zip(self.children, items, strict=True)
        return [leaf for child, item in pairs for leaf in (child.flatten(item) if child else [item])]

    def items_of(self, leaves: Iterable[Any]) -> list[Any]:
        rest = iter(leaves)
        return [child.unflatten(rest) if child else next(rest) for child in self.children]

    def paths(self) -> list[Path]:
        if self.cache_format:
            keys = cache_formats.stored_keys(self.kind, self.context, len(self.children))
        else:
            keys = [pytree.SequenceKey(index) for index in range(len(self.children))]
            with suppress(Exception):  # A class need not have keys, nor take anything for its fields.
                keys = [path[0] for path, _ in pytree.tree_leaves_with_path(self.top.unflatten(keys))][: len(keys)]
        pairs = zip(keys, self.children, strict=True)
        return [(key, *path) for key, child in pairs for path in (child.paths() if child else [()])]


@dataclass(frozen=True)
class PlainTree(Tree):
    """One of a class that is not imported. Its context has the names of its children, and those of its None fields."""

    description: Any

    @cached_property
    def real(self) -> Any:
        return rebuild(self.description)

    def flatten(self, value: Any) -> list[Any]:
        if not isinstance(value, dict):
            return list(self.real.flatten(value))  # Whoever has an instance has imported its class.
        names, absent = self.context
        if {name for name, item in value.items() if item is not None or name not in absent} != set(names):
            raise ValueError(f"expected the fields {names}, but got {list(value)}")
        return self.leaves_in([value[name] for name in names])

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return Fields(zip(self.context[0], self.items_of(leaves), strict=True), **dict.fromkeys(self.context[1]))


def field_names(kind: str, context: Any, count: int) -> tuple[list[Any], list[str]]:
    """As the contexts of model outputs, of dataclasses and of caches give them. Other children go by position."""
    match context:
        case [[*names], [*absent]] if len(names) == count and all(isinstance(name, str) for name in names + absent):
            return names, absent
        case [*names] if len(names) == count and all(isinstance(name, str) for name in names):
            return names, []
    return cache_formats.part_names(kind, context, count) or list(range(count)), []


def describe(tree: Tree | None) -> Any:
    """A leaf is None, and a container is (its class, whether a named tuple, its fields or keys, its children)."""
    if tree is None:
        return None
    kind, context = (tree.context, tree.context._fields) if tree.kind is namedtuple else (tree.kind, tree.context)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if not is_literal(context):
        raise TypeError(f"stillrun: a model cannot take or return a {name} described by {context}. Use a dict")
    return name, tree.kind is namedtuple, context, [describe(child) for child in tree.children]


def rebuild(description: Any, is_plain: bool = False) -> Tree | None:
    """If `is_plain`, it imports nothing."""
    if description is None:
        return None
    name, is_named_tuple, context, parts = description
    children = tuple(rebuild(part, is_plain) for part in parts)
    kind: Any = None
    if not is_plain or name.partition(":")[0] in ("builtins", "collections", "torch.return_types"):
        with suppress(ImportError, AttributeError, ValueError):
            kind = pkgutil.resolve_name(name)
    elif not is_named_tuple:
        return PlainTree(Fields, field_names(name, context, len(children)), children, description)
    if is_named_tuple:
        is_same = getattr(kind, "_fields", None) == context
        short_name = name.replace(":", ".").rpartition(".")[2]
        return Tree(namedtuple, kind if is_same else namedtuple(short_name, context), children)
    tree = Tree(kind, context, children)
    if kind is None or not (tree.cache_format or kind in pytree.SUPPORTED_NODES):
        raise TypeError(
            f"stillrun: the model takes or returns a {name}. Make that class importable, and register it with "
            "torch.export as when the model was compiled, before loading the model. Or load it with plain_results=True"
        )
    return tree


def is_literal(value: Any) -> bool:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True
