"""What `accelerate` sets as a module's `forward`."""

import warnings
from types import MethodType
from typing import Any

from torch import nn

from stillrun._accelerate.accelerator import Accelerator
from stillrun._accelerate.entry import CallError
from stillrun._accelerate.freeing import is_passing_through
from stillrun._accelerate.modes import ModeError, is_being_traced
from stillrun._model import Model
from stillrun._support.errors import NeedsEagerError
from stillrun._verify.originals import AcceleratedForward


class Forward(AcceleratedForward):
    """Runs a call on a graph if it can, and else in eager. Libraries that read its signature find the original's."""

    def __init__(self, accelerator: Accelerator, module: nn.Module) -> None:
        self.accelerator, self.module = accelerator, module
        self.replaced = vars(module).get("forward")

    @staticmethod
    def of(module: nn.Module) -> "Forward | None":
        forward = vars(module).get("forward")
        return forward if isinstance(forward, Forward) else None

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.replaced:
            vars(self.module)["forward"] = self.replaced

    def restore(self) -> None:
        self.accelerator.require_eager("comparing with eager")
        self.remove()

    def models(self) -> list[Model]:
        return [graph.model for graph in self.accelerator.status().graphs]

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or MethodType(type(self.module).forward, self.module)

    def in_eager(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__annotations__", "__defaults__", "__globals__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_being_traced() or is_passing_through.get():
            return self.__wrapped__(*args, **kwargs)
        try:
            return self.accelerator.run(self.module, self.in_eager, args, kwargs)
        except NeedsEagerError as error:
            refusal = error
        try:
            return self.run_in_eager(refusal, args, kwargs)
        finally:
            del refusal  # Its traceback holds this frame.

    def run_in_eager(self, refusal: NeedsEagerError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Its accelerated parts may still run on graphs of their own."""
        name, choices, reason = type(self.module).__name__, self.accelerator.choices, str(refusal)
        if isinstance(refusal, CallError) and refusal.__cause__ and (choices.strict or not choices.keep_eager):
            raise refusal.__cause__ from None
        if choices.strict:
            raise RuntimeError(f"stillrun: this call of {name} would run in eager: {reason}") from refusal
        self.accelerator.require_eager(f"this call of {name} would run in eager, since {reason.rstrip('.')}. That")
        token = is_passing_through.set(isinstance(refusal, ModeError | CallError))
        try:
            result = self.__wrapped__(*args, **kwargs)
        finally:
            is_passing_through.reset(token)
        if isinstance(refusal, CallError):
            refusal.remember()
        if self.accelerator.note_eager(self.module, reason):
            warnings.warn(f"stillrun: such calls of {name} run in eager: {reason}", stacklevel=5)
        return result
