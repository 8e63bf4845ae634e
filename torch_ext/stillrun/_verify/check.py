"""Tells whether a compiled model gives the answers of its original."""

import math
from collections.abc import Callable
from typing import Any

import torch

from stillrun._support.call import Call, outcome
from stillrun._support.messages import cause_of
from stillrun._verify.compare import Difference, compare, worst
from stillrun._verify.originals import callable_copy, eager_copy, precision_of, unoptimised


def check(fast: Callable[..., Any], original: Any, inputs: Any) -> Difference:
    """Call both models on each set of inputs in turn, and compare the results and what is left in the arguments.

    `original` is a module, a script, an `ExportedProgram` or a function. `inputs` is a list of sets, or a single one. A
    set is a tuple of arguments, a mapping of keywords, or one tensor. Give several shapes, since a trace may be right
    only at its own. An accelerated `original` runs in eager, so `check(model, model, inputs)` checks `accelerate`.

    Returns the largest difference, or raises an `AssertionError` with it as the argument if rounding cannot explain it.
    Inputs that both models refuse prove nothing, and raise a `ValueError`. Copies are what runs, so the state of a
    module, the inputs and the seed stay as they are.

    For a model with narrow weights, the error is the norm of the difference over that of the original's answer.
    """
    return check_within_rounding(fast, original, inputs, precision_of)


def check_within_rounding(
    fast: Callable[..., Any], original: Any, inputs: Any, find_precision: Callable[[Any], str] = lambda _: "float32"
) -> Difference:
    calls = [Call.of(each) for each in (inputs if isinstance(inputs, list) else [inputs])]
    if not calls:
        raise ValueError("stillrun: check needs at least one set of inputs, but the list is empty")
    ours, theirs = callable_copy(fast), eager_copy(original)
    with unoptimised(original):
        largest = worst(
            [difference(ours, theirs, call, f"call {number}", find_precision) for number, call in enumerate(calls)]
        )
    if not largest.is_tolerable:
        raise AssertionError(largest)
    return largest


def difference(
    fast: Callable[..., Any], original: Callable[..., Any], call: Call, place: str, find_precision: Callable[[Any], str]
) -> Difference:
    generator = torch.default_generator.clone_state()  # Another thread may draw between the two calls.
    expected, got = attempt(original, call, generator), attempt(fast, call, generator)
    if isinstance(expected, Exception):
        if isinstance(got, Exception):
            raise ValueError(
                f"stillrun: nothing was checked, since both models refuse {place}. The original: {cause_of(expected)}"
            ) from expected
        return Difference(place, "an answer", f"an error ({cause_of(expected)})", math.inf)
    if isinstance(got, Exception):
        return Difference(place, f"an error ({cause_of(got)})", "an answer", math.inf)
    precision = find_precision(fast)
    return worst(compare(got[part], expected[part], f"{place}, {part}", precision) for part in expected)


def attempt(model: Callable[..., Any], call: Call, generator: torch.Generator) -> dict[str, Any] | Exception:
    try:
        return outcome(model, call, generator)
    except Exception as error:
        return error
