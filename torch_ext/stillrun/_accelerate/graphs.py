"""Captures one graph of an accelerated model, over the weights that its others have packed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from stillrun._accelerate.calls import NeedsEagerError
from stillrun._accelerate.forward import Forward
from stillrun._accelerate.libraries import remove_shortcuts
from stillrun._accelerate.weights import Weights, stand_in
from stillrun._call import Call, outcome
from stillrun._compare import compare, relative_error
from stillrun._copies import copy_module
from stillrun._model import Model
from stillrun._precision import Request, named_weights, reduce, report


def plain_copy(root: nn.Module) -> nn.Module:
    """It shares the parameters, and has each `forward` of its own back."""
    result = copy_module(root, stand_in)
    for module in result.modules():
        Forward.remove(module)
    remove_shortcuts(result)
    return result


def capture(
    subject: nn.Module,
    examples: Sequence[Sequence[Tensor]],
    weights: Weights,
    settings: dict[str, str],
    dynamic_shapes: Any = None,
    expected: Callable[[], Any] | None = None,
    calibrates: bool = False,
) -> Model:
    """On the first example. `expected` gives the result's first part, if the subject's own run would prove little."""
    from stillrun._capture import capture_module  # here, since it takes seconds to import

    calls = [Call((tuple(tensors),), {}) for tensors in examples]
    if weights.some_are_freed:
        model = capture_module(subject, calls[0], dynamic_shapes, settings, weights.as_they_are(), checks=False).model
        return without_state(model)

    exact = {name: value for name, value in settings.items() if name != "precision"}
    captured = capture_module(subject, calls[0], dynamic_shapes, exact, checks=expected is None)
    model = without_state(captured.model)
    precision = settings.get("precision", "float32")
    result = outcome(model, calls[0])["result"] if expected or precision != "float32" else None
    if expected:
        difference = compare(result[0], expected(), "the result", model._engine.precision())  # type: ignore[index]
        if not difference.is_tolerable:
            raise NeedsEagerError(f"with a cache of fixed capacity it gives another answer. {difference}")
    if precision == "float32":
        return model
    if calibrates:
        return reduce(
            model,
            Request(precision, calls, [name for name, _ in named_weights(model) if name in weights.as_they_are()]),
        )
    model = captured.compile(settings, weights.as_they_are())
    report(model, Request(precision, [], []), relative_error(outcome(model, calls[0])["result"], result))
    return model


def without_state(model: Model) -> Model:
    if model._engine.writes_state():
        raise NeedsEagerError("it writes to its buffers, of which a graph has only copies")
    return model
