"""The states of a module in which no call can run on a graph."""

from torch import nn
from torch.utils.hooks import RemovableHandle

from stillrun import _C
from stillrun._libraries import is_own_hook


class Modes:
    """`obstacle` is the reason, or empty."""

    def __init__(self, root: nn.Module) -> None:
        modules = dict(root.named_modules())
        hooks = [
            (path, part) for path, x in modules.items() for part in (x._forward_hooks, x._forward_pre_hooks) if path
        ]
        everywhere = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        hooks += [(path, part) for path in list(modules)[1:2] for part in everywhere]
        self.next_hook = RemovableHandle.next_id
        flags = [(vars(module), "training") for module in modules.values()]
        self.watch = _C.Watch([part for _, part in hooks if part], flags, [])
        hooked = next((path for path, part in hooks if not all(map(is_own_hook, part.values()))), None)
        self.obstacle = f"its submodule '{hooked}' has a hook, which a graph would not call" if hooked else ""
        if any(module.training for module in modules.values()):
            self.obstacle = "it is in training mode. Call .eval() on it"

    def are_current(self) -> bool:
        return self.next_hook == RemovableHandle.next_id and not self.watch.sees_a_change()
