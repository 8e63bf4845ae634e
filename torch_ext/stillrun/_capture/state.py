"""The attributes and buffers that a module's `forward` assigns or edits. A graph takes them, and gives them back."""

from collections.abc import Sequence
from typing import Any

from torch import nn

# An attribute of a module, by the module's path.
Place = tuple[str, str]

# For each place: how the module holds it, and its value.
State = tuple[tuple[str, Any], ...]


def module_at(root: nn.Module, path: str) -> list[nn.Module]:
    """Empty if there is none any more."""
    try:
        return [root.get_submodule(path)]
    except AttributeError:
        return []


def read_state(root: nn.Module, places: Sequence[Place]) -> State:
    def read(path: str, name: str) -> tuple[str, Any]:
        for module in module_at(root, path):
            if name in module._buffers:
                return "transient" if name in module._non_persistent_buffers_set else "buffer", module._buffers[name]
            if name in vars(module):
                return "attribute", vars(module)[name]
        return "absent", None

    return tuple([read(*place) for place in places])


def write_state(root: nn.Module, places: Sequence[Place], state: State) -> None:
    for (path, name), (kind, value) in zip(places, state, strict=True):
        for module in module_at(root, path):
            own = {"attribute": vars(module), "absent": {}}.get(kind, module._buffers)
            own[name] = value
            for held in (vars(module), module._buffers):
                if held is not own:
                    held.pop(name, None)
            transient = module._non_persistent_buffers_set
            (transient.add if kind == "transient" else transient.discard)(name)
