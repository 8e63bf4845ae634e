"""Runs the model that a compiled one is measured against, on a copy and with no optimisation."""

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeGuard

import torch
from torch import nn

from stillrun._compat.torchscript import load_script
from stillrun._model import Model
from stillrun._model.layout import ATTRIBUTE, Layout
from stillrun._support.copies import copy_module
from stillrun._verify.compare import USUAL_ERRORS


class AcceleratedForward(ABC):
    """What a check needs of the `forward` that `accelerate` gives a module."""

    @abstractmethod
    def models(self) -> list[Model]:
        """Those of the graphs that have been recorded so far."""

    @abstractmethod
    def restore(self) -> None:
        """Puts the module's own back."""


def is_script(model: Any) -> TypeGuard[torch.jit.ScriptModule]:
    return isinstance(model, torch.jit.ScriptModule) and not isinstance(model, Model)


def is_plain_module(model: Any) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule)


def accelerated_in(model: Any) -> list[AcceleratedForward]:
    forwards = [vars(part).get("forward") for part in model.modules()] if is_plain_module(model) else []
    return [forward for forward in forwards if isinstance(forward, AcceleratedForward)]


def precision_of(model: Any) -> str:
    """The coarsest that it computes in. For an accelerated module that shows only once it has been called."""
    models = [model] if isinstance(model, Model) else [x for forward in accelerated_in(model) for x in forward.models()]
    return max((x._engine.precision() for x in models), key=lambda name: USUAL_ERRORS.get(name, 0), default="float32")


def layout_of(model: Any) -> Layout | None:
    """A script that `Model.save` wrote may take and give flat tuples in place of the model's own containers."""
    return Layout.parse(getattr(model, ATTRIBUTE)) if is_script(model) and hasattr(model, ATTRIBUTE) else None


def copy_of(model: Any) -> Any:
    """Something to call, with state of its own. A function has no state to copy."""
    if isinstance(model, torch.export.ExportedProgram):
        return copy_module(model.module())
    if is_script(model):
        # A deep copy would share the executor, which keeps the plan of its first call, optimised or not.
        return load_script(io.BytesIO(model.save_to_buffer()))
    if isinstance(model, Model):
        return copy.deepcopy(model)
    return copy_module(model) if isinstance(model, nn.Module) else model


def callable_copy(model: Any) -> Callable[..., Any]:
    """A copy that takes the same arguments as the compiled model."""
    layout = layout_of(model)
    return layout.wrap(copy_of(model)) if layout else copy_of(model)


def eager_copy(model: Any) -> Callable[..., Any]:
    """A `callable_copy` of which no part is accelerated."""
    result = callable_copy(model)
    for forward in accelerated_in(result):
        forward.restore()
    return result


@contextmanager
def unoptimised(model: Any) -> Iterator[None]:
    """A script that is first called within this stays unoptimised."""
    with ExitStack() as stack:
        if is_script(model):
            stack.enter_context(torch.jit._fuser.optimized_execution(False))
            # The profiling executor ignores that switch.
            stack.callback(torch._C._jit_set_profiling_mode, torch._C._jit_set_profiling_mode(False))
        yield
