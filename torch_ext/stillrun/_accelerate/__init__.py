"""Speeds up an object in place, so that the library around it goes on calling it as before."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar, Unpack

from torch import nn

from stillrun import _libraries as libraries
from stillrun._accelerate.accelerator import Accelerator, Choices
from stillrun._accelerate.forward import Forward
from stillrun._accelerate.report import Status
from stillrun._model.options import Options, settings_of
from stillrun._weights import Quantization

T = TypeVar("T")


def accelerate(
    obj: T,
    /,
    *,
    strict: bool = False,
    keep_eager: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
    calibration: Any = None,
    keep_float: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> T:
    """Make a module, a Hugging Face model or pipeline, a `SentenceTransformer` or a `CrossEncoder` run on stillrun.

    It changes the object in place and returns it. Each kind of call is captured when it is first made. One that cannot
    be runs in eager with a warning, or raises if `strict`. The other options of `compile` work here too.

    `keep_eager=False` frees the module's own weights once they are packed. `cache_dir` keeps what has been captured, so
    that another process need not capture it again.
    """
    settings = settings_of(options)
    quantization = Quantization.of(settings, calibration, keep_float)
    folder = None if cache_dir is None else os.fsdecode(cache_dir)
    for root in libraries.models_in(obj):
        if isinstance(forward := vars(root).get("forward"), Forward):
            forward.accelerator.weights.require_eager("accelerating it again")
            restore(root)
        accelerator = Accelerator(root, Choices(settings, quantization, bool(strict), bool(keep_eager), folder))
        accelerator.calibrate()
        for path in accelerator.paths:
            Forward.install(accelerator, path)
        libraries.install_shortcuts(root)
        accelerator.weights.forbid_reading()
    return obj


def status(obj: object, /) -> Status:
    """Tell which calls of an accelerated object run on stillrun, and why the others do not."""
    parts = [accelerator.status() for accelerator in accelerators_of(obj)]
    return Status([graph for part in parts for graph in part.graphs], [call for part in parts for call in part.eager])


def restore(obj: T, /) -> T:
    """Undo `accelerate`."""
    for accelerator in accelerators_of(obj):
        accelerator.weights.require_eager("restore")
        for path in accelerator.paths:
            Forward.remove(accelerator.root.get_submodule(path))
        libraries.remove_shortcuts(accelerator.root)
    return obj


def refresh(obj: T, /) -> T:
    """Capture anew, after an edit that PyTorch does not count: through `.data`, NumPy or a Python attribute."""
    for accelerator in accelerators_of(obj):
        accelerator.weights.require_eager("refresh")
        accelerator.start_over()
    return obj


def accelerators_of(obj: object) -> list[Accelerator]:
    modules: list[nn.Module] = [part for model in libraries.models_in(obj) for part in model.modules()]
    found = [forward.accelerator for part in modules if isinstance(forward := vars(part).get("forward"), Forward)]
    if not found:
        raise ValueError(f"stillrun: this {type(obj).__name__} has not been accelerated")
    return list(dict.fromkeys(found))
