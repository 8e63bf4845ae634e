"""Captures one graph of an accelerated model, over the weights that its others have packed."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from stillrun._accelerate.calls import WRONG_LENGTH, ExportWrapper, NeedsEagerError
from stillrun._accelerate.forward import Forward
from stillrun._accelerate.weights import Weights, stand_in
from stillrun._libraries import remove_shortcuts
from stillrun._model import Model
from stillrun._model.options import without_precision
from stillrun._support.call import Call, outcome
from stillrun._support.copies import copy_module
from stillrun._verify.compare import compare, rounding_error
from stillrun._weights import Quantization, named_weights, quantize, report_error


def plain_copy(root: nn.Module) -> nn.Module:
    """It shares the parameters, and has each `forward` of its own back."""
    result = copy_module(root, stand_in)
    for module in result.modules():
        Forward.remove(module)
    remove_shortcuts(result)
    return result


def capture(
    wrapper: ExportWrapper,
    examples: Sequence[Sequence[Tensor]],
    weights: Weights,
    settings: dict[str, str],
    dynamic_shapes: Any = None,
    expected: Callable[[], Any] | None = None,
    calibrates: bool = False,
) -> Model:
    """On the first example. `expected` gives the result's first part, if the wrapper's own run would prove little."""
    from stillrun._capture import capture_module  # here, since it takes seconds to import

    calls = [Call((tuple(tensors),), {}) for tensors in examples]
    if weights.some_are_freed:
        captured = capture_module(wrapper, calls[0], dynamic_shapes, settings, weights.as_they_are(), checks=False)
    else:
        captured = capture_module(
            wrapper, calls[0], dynamic_shapes, without_precision(settings), checks=expected is None
        )
    for export, _ in captured.exports:
        wrapper.vet(export.program)
    if (model := captured.model)._engine.writes_state():
        raise NeedsEagerError("it writes to its buffers, of which a graph has only copies")
    if weights.some_are_freed:
        return model

    precision = settings.get("precision", "float32")
    result = outcome(model, calls[0])["result"] if expected or precision != "float32" else None
    if expected:
        difference = compare(result[0], expected(), "the result", model._engine.precision())  # type: ignore[index]
        if not difference.is_tolerable:
            raise NeedsEagerError(WRONG_LENGTH)
    if precision == "float32":
        return model
    if calibrates:
        kept = weights.as_they_are()
        return quantize(
            model, Quantization(precision, calls, [name for name, _ in named_weights(model) if name in kept])
        )
    model = captured.compile(settings, weights.as_they_are())
    report_error(model, Quantization(precision, [], []), rounding_error([outcome(model, calls[0])["result"]], [result]))
    return model


def tidy_after(model: Model) -> None:
    """An export leaves caches and cycles behind, which hold the weights and much else."""
    from sympy.core.cache import clear_cache

    clear_cache()
    FakeTensorMode.cache_clear()
    gc.collect()
    model.trim()
