"""The Python side of a captured model's signature: what a program's types cannot say.

Those types cover tensors, numbers, strings, tuples, and lists and dicts of one kind of item. Any other argument or
result, such as a dataclass, crosses as the flat tuple of its leaves.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from stillrun._trees import Tree, describe, rebuild

# The attribute of the program that holds the layout as a Python literal. Saved files have it.
ATTRIBUTE = "_stillrun_layout"

# That which lists the attribute and the original name of each weight.
NAMES = "_stillrun_names"


@dataclass(frozen=True)
class Conventions:
    """What the module's own `forward` allows and does, beyond what its export recorded."""

    later: tuple[str, ...] = ()  # The parameters that may follow, by position, those that the example gave so.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The lists and dicts among the arguments that it edits, each with its place among the engine's results. The first
    # of those is the module's own result, and if that is the only one, the engine returns it bare.
    edited: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    arguments: dict[str, Tree | None]  # None for one that crosses as it is
    positional: int  # The example gave the other arguments by keyword.
    result: Tree | None
    conventions: Conventions = field(default_factory=Conventions)
    is_plain: bool = False  # `Fields` stand for the classes of libraries.

    def changes_nothing(self, parameters: list[str]) -> bool:
        """Whether a call that gives each of the engine's `parameters` can go straight to it."""
        is_direct = parameters == list(self.arguments) and self.positional == len(parameters)
        return is_direct and not (any(self.arguments.values()) or self.result or self.conventions.edited)

    def wrap(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = self.bind(args, kwargs)
            result = forward(*self.leaves_of(given))
            result = self.result.unflatten(result) if self.result else result
            return self.carry_edits_back(result, given) if self.conventions.edited else result

        return call

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return self.leaves_of(self.bind(args, kwargs))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A value for each of the arguments. One at its default is the same as one that is left out."""
        names = [*islice(self.arguments, self.positional), *self.conventions.later]
        defaults = self.conventions.defaults
        if len(args) > len(names):
            raise self.refusal(f"expected at most {len(names)} argument(s) by position, but got {len(args)}")
        given = dict(zip(names, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise self.refusal(f"argument '{twice.pop()}' was given twice")
        given |= kwargs
        if given.keys() == self.arguments.keys():
            return given
        for name in (name for name in given if name not in self.arguments):
            if name not in defaults:
                raise self.refusal(f"there is no argument '{name}'")
            if type(given[name]) is not type(defaults[name]) or given[name] != defaults[name]:
                raise self.refusal(f"argument '{name}' was not among the examples, so it must be {defaults[name]!r}")
        if missing := [name for name in self.arguments if name not in given and name not in defaults]:
            raise self.refusal(f"argument '{missing[0]}' is missing")
        return defaults | given

    def refusal(self, fault: str) -> TypeError:
        names = list(self.arguments)
        signature = names[: self.positional] + [f"{name}=..." for name in names[self.positional :]]
        return TypeError(f"stillrun: {fault}. The model was exported with the arguments ({', '.join(signature)})")

    def leaves_of(self, given: dict[str, Any]) -> tuple[Any, ...]:
        values = []
        for name, tree in self.arguments.items():
            try:
                values.append(tuple(tree.flatten(given[name])) if tree else given[name])
            except ValueError as error:
                raise ValueError(f"stillrun: input '{name}' does not nest as it did when exported: {error}") from None
        return tuple(values)

    def carry_edits_back(self, result: Any, given: dict[str, Any]) -> Any:
        results = list(result) if any(self.conventions.edited.values()) else [result]
        for name, place in self.conventions.edited.items():
            container = given[name]
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(results[place])
            results[place] = container
        return results[0]

    def as_text(self) -> str:
        arguments = {name: describe(tree) for name, tree in self.arguments.items()}
        fields = {"arguments": arguments, "positional": self.positional, "result": describe(self.result)}
        return repr(fields | {"conventions": vars(self.conventions)})

    @staticmethod
    def parse(text: str, is_plain: bool = False) -> "Layout":
        fields = ast.literal_eval(text)
        arguments = {name: rebuild(tree, is_plain) for name, tree in fields["arguments"].items()}
        conventions = Conventions(**fields.get("conventions", {}))
        return Layout(arguments, fields["positional"], rebuild(fields["result"], is_plain), conventions, is_plain)
