"""What `accelerate` sets as a module's `forward`."""

import warnings
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.autograd import forward_ad

from stillrun._accelerate.calls import NeedsEagerError

if TYPE_CHECKING:
    from stillrun._accelerate.accelerator import Accelerator


class Forward:
    """Libraries read the signature of `forward`, and find the original's."""

    def __init__(self, accelerator: "Accelerator", path: str) -> None:
        self.accelerator, self.path = accelerator, path
        self.module = accelerator.root.get_submodule(path)
        self.replaced = vars(self.module).get("forward")

    @staticmethod
    def install(accelerator: "Accelerator", path: str) -> None:
        Forward.remove(accelerator.root.get_submodule(path))
        forward = Forward(accelerator, path)
        vars(forward.module)["forward"] = forward

    @staticmethod
    def remove(module: nn.Module) -> None:
        if isinstance(forward := vars(module).get("forward"), Forward):
            del vars(module)["forward"]
            if forward.replaced:
                vars(module)["forward"] = forward.replaced

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__annotations__", "__defaults__", "__globals__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_being_traced():
            return self.__wrapped__(*args, **kwargs)
        try:
            return self.accelerator.run(self.path, self.__wrapped__, args, kwargs)
        except NeedsEagerError as refusal:
            reason, failed = refusal.reason, refusal.failed
            name = type(self.module).__name__
            if self.accelerator.choices.strict:
                raise RuntimeError(f"stillrun: this call of {name} would run in eager: {reason}") from refusal
            self.accelerator.weights.require_eager(
                f"this call of {name} would run in eager, since {reason.rstrip('.')}. That"
            )
        result = self.__wrapped__(*args, **kwargs)  # If it raises too, the fault was the call's and not its kind's.
        if self.accelerator.note_eager(self.path, reason, failed):
            warnings.warn(f"stillrun: such calls of {name} run in eager: {reason}", stacklevel=4)
        return result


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
