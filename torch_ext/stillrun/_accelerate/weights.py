"""The module's own weights, and the packed ones that all its graphs share."""

import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _pytree as pytree

from stillrun import _C
from stillrun._model import Model
from stillrun._weights import matching_names, named_weights

FREED = "needs the module's own weights, which keep_eager=False gives up"

# Graphs name a weight by its place in what is exported.
PREFIX = "root."


class Freed(Tensor):
    """A parameter with its shape, dtype and device, but no values."""

    @staticmethod
    def __new__(cls, like: Tensor) -> "Freed":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            raise RuntimeError(f"stillrun: {func} {FREED}")
        return Freed(args[0])

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError(f"stillrun: pickling {FREED}")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Freed({list(self.shape)}, {self.dtype})"


def refuse_state_dict(*_: object) -> None:
    raise RuntimeError(f"stillrun: state_dict {FREED}")


def tensors_of(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from root.named_parameters(remove_duplicate=False)
    yield from root.named_buffers(remove_duplicate=False)


class Weights:
    def __init__(self, root: nn.Module, keep_eager: bool, keep_float: list[str]) -> None:
        self.root, self.keep_eager = root, keep_eager
        own = dict(tensors_of(root))
        if any(isinstance(tensor, Freed) for tensor in own.values()):
            raise RuntimeError(f"stillrun: it shares a part with another accelerated model, and capturing it {FREED}")
        self.kept = {PREFIX + name: own[name] for name in matching_names(own, keep_float)}
        self.packed: dict[str, Tensor] = {}  # On the storages of the graphs so far.
        self.some_are_freed = False
        self.watch()
        watched_by_optimisers().add(self)

    def watch(self) -> None:
        modules = list(self.root.modules())
        dicts = [part for module in modules for part in (module._parameters, module._buffers, module._modules)]
        held = pytree.tree_leaves([vars(module) for module in modules])
        self._watch = _C.Watch(dicts, [], [value for value in held if isinstance(value, Tensor)])
        self.were_stepped = False

    def have_changed(self) -> bool:
        return self.were_stepped or self._watch.sees_a_change()

    def require_eager(self, what: str) -> None:
        if not self.keep_eager:
            raise RuntimeError(f"stillrun: {what} {FREED}")

    def forbid_reading(self) -> None:
        if not self.keep_eager:
            self.root.requires_grad_(False)
            self.root.register_state_dict_pre_hook(refuse_state_dict)

    def as_they_are(self) -> dict[str, Tensor]:
        """What the next graph must take without rounding it, under every name that it has."""
        known = self.kept | self.packed
        by_identity = {id(x): known[PREFIX + name] for name, x in tensors_of(self.root) if PREFIX + name in known}
        return {PREFIX + name: by_identity[id(x)] for name, x in tensors_of(self.root) if id(x) in by_identity}

    def adopt(self, model: Model) -> None:
        self.packed = dict(named_weights(model)) | self.packed
        if self.keep_eager:
            return
        parameters = list(self.root.named_parameters(remove_duplicate=False))
        packed = [x for name, x in parameters if PREFIX + name in self.packed and type(x) is nn.Parameter]
        freed = {id(x): nn.Parameter(Freed(x), requires_grad=False) for x in packed if x.is_floating_point()}
        for name, parameter in parameters:
            if id(parameter) in freed:
                path, _, own_name = name.rpartition(".")
                setattr(self.root.get_submodule(path), own_name, freed[id(parameter)])
        self.kept = {name: tensor for name, tensor in self.kept.items() if id(tensor) not in freed}
        self.some_are_freed |= bool(freed)
        self.watch()


def stand_in(tensor: Tensor) -> Tensor | None:
    """For a copy of the module that is only exported. Memory that is never touched costs nothing."""
    if isinstance(tensor, Freed):
        return nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype), requires_grad=False)
    if not isinstance(tensor, nn.Parameter):
        return None
    with torch.inference_mode(False):  # An export refuses what was made in that mode.
        return nn.Parameter(tensor.detach().clone(), requires_grad=False) if tensor.is_inference() else tensor


@cache
def watched_by_optimisers() -> "weakref.WeakSet[Weights]":
    """A fused optimiser leaves the versions of its parameters as they were."""
    watched: weakref.WeakSet[Weights] = weakref.WeakSet()

    def after_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
        if unchanged := [weights for weights in watched if weights.packed and not weights.were_stepped]:
            stepped = {id(parameter) for group in optimiser.param_groups for parameter in group["params"]}
            for weights in unchanged:
                weights.were_stepped = not stepped.isdisjoint(map(id, weights.root.parameters()))

    register_optimizer_step_post_hook(after_step)
    return watched
