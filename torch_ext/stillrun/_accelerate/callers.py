"""Tells a `forward` which of its results the library's method around it will read, so that the rest can be left out."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from stillrun._accelerate.forward import Forward
from stillrun._accelerate.freeing import is_passing_through
from stillrun._accelerate.job import Job, frugal_caller
from stillrun._accelerate.modes import is_being_traced
from stillrun._support.errors import NeedsEagerError

EMBEDDING = "sentence_embedding"


class Caller:
    """Stands for a method of a module. `is_frugal` takes the same arguments, and says if the padding stays unseen."""

    def __init__(self, module: nn.Module, name: str, is_frugal: Callable[..., bool]) -> None:
        self.module, self.name, self.is_frugal = module, name, is_frugal

    @property
    def __wrapped__(self) -> Any:
        return MethodType(getattr(type(self.module), self.name), self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = frugal_caller.set(self.module if self.is_frugal(self.module, *args, **kwargs) else None)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            frugal_caller.reset(token)


class PooledForward(Forward):
    """That of a `SentenceTransformer`. Within `encode`, one graph has the transformer and the pooling."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_alone = not (is_being_traced() or is_passing_through.get() or has_hooks(self.module))
        if is_alone and frugal_caller.get() is self.module and len(args) == 1:
            job = Job(((dict(args[0]),), kwargs), embedding_of, EMBEDDING)
            try:
                return self.accelerator.entry_for(self.module).run(self.in_eager, job)
            except NeedsEagerError:
                pass  # The transformer may still have a graph of its own.
        return self.__wrapped__(*args, **kwargs)


def embedding_of(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return {EMBEDDING: forward(dict(args[0]), **kwargs)[EMBEDDING]}


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or nn.modules.module._global_forward_hooks)
