"""The Python side of a captured model's signature: what TorchScript's types cannot say.

Those types cover tensors, numbers, strings, tuples, and lists and dicts of one kind of item. Any other argument or
result, such as a dataclass, crosses as the flat tuple of its leaves.
"""

import ast
import pkgutil
from collections import namedtuple
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

# The attribute of the module that holds the layout as a Python literal. Saved files have it.
ATTRIBUTE = "_stillrun_layout"


@dataclass(frozen=True)
class Layout:
    arguments: dict[str, pytree.TreeSpec | None]  # None for one that crosses as it is
    positional: int  # The other arguments come by keyword only.
    result: pytree.TreeSpec | None

    def wrap(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = forward(*self.flatten(args, kwargs))
            return result if self.result is None else self.result.unflatten(result)

        return call

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        def refuse(fault: str) -> TypeError:
            names = list(self.arguments)
            signature = names[: self.positional] + [f"{name}=..." for name in names[self.positional :]]
            return TypeError(f"stillrun: {fault}. The model was exported with the arguments ({', '.join(signature)})")

        if len(args) > self.positional:
            raise refuse(f"expected at most {self.positional} argument(s) by position, but got {len(args)}")
        given = dict(zip(self.arguments, args, strict=False))
        for name in kwargs:
            if name in given or name not in self.arguments:
                raise refuse(
                    f"argument '{name}' was given twice" if name in given else f"there is no argument '{name}'"
                )
        given |= kwargs
        if len(given) < len(self.arguments):
            raise refuse(f"argument '{next(name for name in self.arguments if name not in given)}' is missing")
        return tuple(leaves_of(given[name], spec, name) for name, spec in self.arguments.items())

    def as_text(self) -> str:
        arguments = {name: describe(spec) for name, spec in self.arguments.items()}
        return repr({"arguments": arguments, "positional": self.positional, "result": describe(self.result)})

    @staticmethod
    def parse(text: str) -> "Layout":
        fields = ast.literal_eval(text)
        arguments = {name: rebuild(spec) for name, spec in fields["arguments"].items()}
        return Layout(arguments, fields["positional"], rebuild(fields["result"]))


def leaves_of(value: Any, spec: pytree.TreeSpec | None, name: str) -> Any:
    try:
        return value if spec is None else tuple(spec.flatten_up_to(value))
    except ValueError as error:
        raise ValueError(f"stillrun: input '{name}' does not nest as it did when exported: {error}") from None


def describe(spec: pytree.TreeSpec | None) -> Any:
    """A leaf is None, and a container is (its class, whether a named tuple, its fields or keys, its children)."""
    if spec is None or spec.is_leaf():
        return None
    kind, context = (spec.context, spec.context._fields) if spec.type is namedtuple else (spec.type, spec.context)
    name = f"{kind.__module__}:{kind.__qualname__}"
    try:
        ast.literal_eval(repr(context))
    except (ValueError, SyntaxError):
        raise TypeError(
            f"stillrun: a model cannot take or return a {name} described by {context}. Use a dict"
        ) from None
    return name, spec.type is namedtuple, context, [describe(child) for child in spec.children()]


def rebuild(description: Any) -> pytree.TreeSpec | None:
    if description is None:
        return None
    name, is_named_tuple, context, parts = description
    children = [rebuild(part) or pytree.treespec_leaf() for part in parts]
    kind: Any = None
    with suppress(ImportError, AttributeError, ValueError):
        kind = pkgutil.resolve_name(name)
    if is_named_tuple:
        is_same = getattr(kind, "_fields", None) == context
        short_name = name.replace(":", ".").rpartition(".")[2]
        return pytree.TreeSpec(namedtuple, kind if is_same else namedtuple(short_name, context), children)
    if kind is not None and name.startswith("transformers.cache_utils:"):
        register_hugging_face_cache()
    if kind not in pytree.SUPPORTED_NODES:
        raise TypeError(
            f"stillrun: the model takes or returns a {name}. Make that class importable, and register it with "
            "torch.export as when the model was compiled, before loading the model"
        )
    return pytree.TreeSpec(kind, context, children)


def register_hugging_face_cache() -> None:
    """Its decoders return their keys and values in classes that it leaves to the user to register."""
    from transformers import EncoderDecoderCache
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    register_dynamic_cache_export_support()
    if EncoderDecoderCache not in pytree.SUPPORTED_NODES:
        parts = ("self_attention_cache", "cross_attention_cache")
        pytree.register_pytree_node(
            EncoderDecoderCache,
            lambda cache: ([getattr(cache, part) for part in parts], None),
            lambda caches, _: EncoderDecoderCache(*caches),
            flatten_with_keys_fn=lambda cache: ([(pytree.GetAttrKey(p), getattr(cache, p)) for p in parts], None),
        )
