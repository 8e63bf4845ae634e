"""Speeds up an object in place, so that the library around it goes on calling it as before."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar, Unpack

from torch import nn

from stillrun import _libraries as libraries
from stillrun._accelerate import stored_names  # noqa: F401  It registers them.
from stillrun._accelerate.accelerator import Accelerator, Choices
from stillrun._accelerate.callers import Caller, PooledForward
from stillrun._accelerate.forward import Forward
from stillrun._accelerate.freeing import refuse_state_dict
from stillrun._accelerate.report import Status
from stillrun._compat.transformers_releases import objection
from stillrun._model.options import Options, settings_of
from stillrun._weights.quantization import Quantization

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

    It changes the object in place and returns it. Each kind of call is recorded when it is first made. One that
    cannot be runs in eager with a warning, or raises if `strict`. The options of `compile` work here too.

    `keep_eager=False` frees the module's own weights once they are packed. `cache_dir` keeps the packed weights, so
    that another process need not pack, round or calibrate them again.
    """
    settings = settings_of(options)
    quantization = Quantization.of(settings, calibration, keep_float)
    folder = None if cache_dir is None else os.fsdecode(cache_dir)
    libraries.check_calibration(obj, quantization.calibration)
    for root in (roots := libraries.models_in(obj)):
        if forward := Forward.of(root):
            forward.accelerator.require_eager("accelerating it again")
            uninstall(forward.accelerator)
        install(Accelerator(root, Choices(settings, quantization, bool(strict), bool(keep_eager), folder)))
    if isinstance(obj, nn.Module) and libraries.pools_one_model(obj, roots):
        remove_own(obj)
        PooledForward(accelerators_of(obj)[0], obj).install()
        vars(obj)["encode"] = Caller(obj, "encode", libraries.encodes_sentences)
    return obj


def install(accelerator: Accelerator) -> None:
    root = accelerator.root
    if accelerator.choices.quantization.calibration:
        accelerator.prepare_weights()
    for module in libraries.entry_points(root):
        if other := Forward.of(module):
            other.remove()
        Forward(accelerator, module).install()
    if libraries.comes_from(root, "transformers", "GenerationMixin") and not objection():
        from stillrun._accelerate.beams import reorder_cache  # here, since they import transformers
        from stillrun._compat.sampling import Processors

        vars(root)[libraries.PROCESSORS] = Processors(root)
        if libraries.has_plain_generate(root):
            vars(root)["generate"] = Caller(root, "generate", libraries.hides_its_cache)
        if not hasattr(root, libraries.REORDER) and libraries.takes_dynamic_cache(root):
            vars(root)[libraries.REORDER] = reorder_cache
    if not accelerator.choices.keep_eager:
        root.requires_grad_(False)
        root.register_state_dict_pre_hook(refuse_state_dict)


def uninstall(accelerator: Accelerator) -> None:
    for module in accelerator.root.modules():
        if (forward := Forward.of(module)) and forward.accelerator is accelerator:
            forward.remove()
    remove_own(accelerator.root)


def remove_own(module: nn.Module) -> None:
    """Takes out what stands for its methods."""
    if forward := Forward.of(module):
        forward.remove()
    for name in (libraries.PROCESSORS, libraries.REORDER, "generate", "encode"):
        if getattr(vars(module).get(name), "__module__", "").startswith("stillrun."):
            del vars(module)[name]


def status(obj: object, /) -> Status:
    """Tell which calls of an accelerated object run on stillrun, and why the others do not."""
    parts = [accelerator.status() for accelerator in accelerators_of(obj)]
    return Status([graph for part in parts for graph in part.graphs], [call for part in parts for call in part.eager])


def restore(obj: T, /) -> T:
    """Undo `accelerate`."""
    for accelerator in accelerators_of(obj):
        accelerator.require_eager("restore")
        uninstall(accelerator)
    if isinstance(obj, nn.Module):
        remove_own(obj)
    return obj


def refresh(obj: T, /) -> T:
    """Forget the graphs and the packed weights, so that the next call captures anew."""
    for accelerator in accelerators_of(obj):
        accelerator.require_eager("refresh")
        accelerator.start_over()
    return obj


def accelerators_of(obj: object) -> list[Accelerator]:
    modules: list[nn.Module] = [part for model in libraries.models_in(obj) for part in model.modules()]
    found = [forward.accelerator for part in modules if (forward := Forward.of(part))]
    if not found:
        raise ValueError(f"stillrun: this {type(obj).__name__} has not been accelerated")
    return list(dict.fromkeys(found))
