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

from stillrun import _hugging_face as hugging_face

Path = tuple[Any, ...]  # of pytree's keys


def leaves_with_paths(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The children of a class that was registered with no keys go by their position."""
    if cache := hugging_face.own_format(type(value)):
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
    def cache_format(self) -> hugging_face.Format | None:
        return hugging_face.stored_format(self.kind, self.context)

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
        pairs = zip(self.children, items, strict=True)
        return [leaf for child, item in pairs for leaf in (child.flatten(item) if child else [item])]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        rest = iter(leaves)
        join = self.cache_format.join if self.cache_format else pytree.SUPPORTED_NODES[self.kind].unflatten_fn
        return join([child.unflatten(rest) if child else next(rest) for child in self.children], self.context)

    def paths(self) -> list[Path]:
        if self.cache_format:
            keys = hugging_face.stored_keys(self.kind, self.context, len(self.children))
        else:
            keys = [pytree.SequenceKey(index) for index in range(len(self.children))]
            with suppress(Exception):  # A class need not have keys, nor take anything for its fields.
                keys = [path[0] for path, _ in pytree.tree_leaves_with_path(self.top.unflatten(keys))][: len(keys)]
        pairs = zip(keys, self.children, strict=True)
        return [(key, *path) for key, child in pairs for path in (child.paths() if child else [()])]


def describe(tree: Tree | None) -> Any:
    """A leaf is None, and a container is (its class, whether a named tuple, its fields or keys, its children)."""
    if tree is None:
        return None
    kind, context = (tree.context, tree.context._fields) if tree.kind is namedtuple else (tree.kind, tree.context)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if not is_literal(context):
        raise TypeError(f"stillrun: a model cannot take or return a {name} described by {context}. Use a dict")
    return name, tree.kind is namedtuple, context, [describe(child) for child in tree.children]


def rebuild(description: Any) -> Tree | None:
    if description is None:
        return None
    name, is_named_tuple, context, parts = description
    children = tuple(map(rebuild, parts))
    kind: Any = None
    with suppress(ImportError, AttributeError, ValueError):
        kind = pkgutil.resolve_name(name)
    if is_named_tuple:
        is_same = getattr(kind, "_fields", None) == context
        short_name = name.replace(":", ".").rpartition(".")[2]
        return Tree(namedtuple, kind if is_same else namedtuple(short_name, context), children)
    tree = Tree(kind, context, children)
    if kind is None or not (tree.cache_format or kind in pytree.SUPPORTED_NODES):
        raise TypeError(
            f"stillrun: the model takes or returns a {name}. Make that class importable, and register it with "
            "torch.export as when the model was compiled, before loading the model"
        )
    return tree


def is_literal(value: Any) -> bool:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True
