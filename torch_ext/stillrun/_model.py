"""Compiled models, and the two ways to make one."""

import os
from typing import Any, Literal

import torch

from stillrun import _C

Linear = Literal["auto", "blas"]


class Model(_C.Caller):
    """A compiled model. Call it as you would the original, from any number of threads.

    The original's other exported methods are attributes of it.
    """

    def __init__(self, engine: _C.Engine) -> None:
        self._engine = engine
        engine.bind(self, "forward")
        for name in engine.methods():
            if not hasattr(Model, name):
                method = _C.Caller()
                engine.bind(method, name)
                setattr(self, name, method)

    @property
    def handle(self) -> torch.ScriptObject:
        """The model as a `torch.classes.stillrun.Model`, for `torch.ops.stillrun.run` and for TorchScript."""
        return self._engine.handle()

    def explain(self, /, *args: Any, **kwargs: Any) -> _C.Report:
        """Tell what a call with these arguments does. It runs on copies, so it changes no argument and no state."""
        return self._engine.explain(args, kwargs)


def compile(
    model: "torch.jit.ScriptModule | torch.jit.ScriptFunction[Any, Any]",
    *,
    linear: Linear = "auto",
    debug: bool = False,
) -> Model:
    """Compile a scripted or traced module or function. Later edits to it do not reach the result.

    `linear="blas"` sends every matrix product to ATen's BLAS. `debug=True` poisons dead memory and checks guards
    between values, which is slow.
    """
    if isinstance(model, torch.jit.ScriptModule):
        return Model(_C.Engine.from_module(model._c, linear, debug))
    if isinstance(model, torch.jit.ScriptFunction):
        return Model(_C.Engine.from_function(model, linear, debug))
    raise TypeError(
        f"stillrun: compile takes the result of torch.jit.script or torch.jit.trace, but got {type(model).__name__}"
    )


def load(path: str | os.PathLike[str], *, linear: Linear = "auto", debug: bool = False) -> Model:
    """Compile an archive that `torch.jit.save` wrote, with the options of `compile`.

    Such a file is code, so load only what you trust.
    """
    return Model(_C.Engine.from_file(os.fspath(path), linear, debug))
