"""The states of a module and of its thread in which no call can run on a graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.hooks import RemovableHandle

from stillrun import _C
from stillrun._compat.transformers_releases import objection
from stillrun._libraries import comes_from, is_own_hook
from stillrun._support.errors import NeedsEagerError


class ModeError(NeedsEagerError):
    """The reason holds for the module's parts too."""


class Modes:
    """Watches a module for training mode and for hooks."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.look()

    def look(self) -> None:
        next_hook, watch, modules = RemovableHandle.next_id, _C.AttributeWatch(), dict(self.root.named_modules())
        hooks = [
            (path, part) for path, x in modules.items() for part in (x._forward_hooks, x._forward_pre_hooks) if path
        ]
        everywhere = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        hooks += [(path, part) for path in list(modules)[1:2] for part in everywhere]
        for module in modules.values():
            watch.add_keys(vars(module), ["training"])
        for held in filter(None, [*(part for _, part in hooks), *(module._modules for module in modules.values())]):
            watch.add_dict(held)
        hooked = next((path for path, part in hooks if not all(map(is_own_hook, part.values()))), None)
        obstacle = f"its submodule '{hooked}' has a hook, which a graph would not call" if hooked else ""
        if any(comes_from(module, "transformers") for module in modules.values()):
            obstacle = objection() or obstacle
        if any(module.training for module in modules.values()):
            obstacle = "it is in training mode. Call .eval() on it"
        self.seen = next_hook, watch, obstacle

    def check(self) -> None:
        if self.seen[0] != RemovableHandle.next_id or self.seen[1].sees_change():
            self.look()
        if self.seen[2] or torch.is_autocast_enabled("cpu"):
            raise ModeError(self.seen[2] or "it is under autocast")


def is_being_traced() -> bool:
    """By this thread. A tracer wants to see the module's own operators."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


@contextmanager
def in_eval_mode(root: nn.Module) -> Iterator[None]:
    training = [module for module in root.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
