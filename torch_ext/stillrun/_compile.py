"""The two ways to make a model."""

import os
from typing import Any, Literal, TypedDict, Unpack

import torch

from stillrun import _C
from stillrun._model import Model


class Options(TypedDict, total=False):
    linear: Literal["auto", "blas"]
    debug: bool
    max_plans: int
    max_plan_bytes: int
    max_idle_arena_bytes: int


def settings_of(options: Options) -> dict[str, str]:
    return {name: str(value) for name, value in options.items()}


def compile(model: "torch.jit.ScriptModule | torch.jit.ScriptFunction[Any, Any]", **options: Unpack[Options]) -> Model:
    """Compile a scripted or traced module or function. Later edits to it do not reach the result.

    `linear="blas"` sends every matrix product to ATen's BLAS. `debug=True` poisons dead memory and checks guards
    between values, which is slow. `max_plans`, `max_plan_bytes` and `max_idle_arena_bytes` cap what is kept between
    calls.
    """
    if isinstance(model, Model):
        raise TypeError("stillrun: the model is compiled already. For another copy of it, use copy.deepcopy")
    if isinstance(model, torch.jit.ScriptModule):
        return Model(_C.Engine.from_module(model._c, settings_of(options)))
    if isinstance(model, torch.jit.ScriptFunction):
        return Model(_C.Engine.from_function(model, settings_of(options)))
    raise TypeError(
        f"stillrun: compile takes the result of torch.jit.script or torch.jit.trace, but got {type(model).__name__}"
    )


def load(path: str | os.PathLike[str], **options: Unpack[Options]) -> Model:
    """Open a file that `Model.save` or `torch.jit.save` wrote. Each option of `compile` replaces that in the file.

    Such a file is code, so load only what you trust.
    """
    return Model(_C.Engine.from_file(os.fspath(path), settings_of(options)))
