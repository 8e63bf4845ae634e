"""Rounds the weights of a compiled model, and measures what that costs."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from stillrun import _C
from stillrun._model import Model
from stillrun._model.layout import NAMES
from stillrun._support.call import Call
from stillrun._verify.compare import USUAL_ERRORS, rounding_error
from stillrun._weights.calibration import Calibration, results, rounded

log = logging.getLogger("stillrun")


@dataclass(frozen=True)
class Quantization:
    """The options of `compile` that concern precision."""

    precision: str
    calibration: list[Call]
    keep_float: list[str]

    @staticmethod
    def of(settings: Mapping[str, str], calibration: Any, keep_float: Any) -> "Quantization":
        precision = settings.get("precision", "float32")
        if precision == "float32" and (calibration is not None or keep_float is not None):
            raise ValueError("stillrun: calibration and keep_float need a precision, such as precision='int8'")
        if precision != "float32" and settings.get("linear") == "blas":
            raise ValueError("stillrun: linear='blas' needs the weights as they came, and cannot go with a precision")
        patterns = (
            [] if keep_float is None else keep_float if isinstance(keep_float, list | tuple | set) else [keep_float]
        )
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"stillrun: keep_float takes patterns of module names, but got {keep_float!r}")
        return Quantization(precision, [] if calibration is None else calls_of(calibration), list(patterns))


def calls_of(calibration: Any) -> list[Call]:
    """A list, a generator or a data loader has many sets of inputs, and anything else is one."""
    is_one = isinstance(calibration, Tensor | tuple | Mapping | str) or not hasattr(calibration, "__iter__")
    calls = [Call.of(each) for each in ([calibration] if is_one else calibration)]
    if not calls:
        raise ValueError("stillrun: calibration needs at least one set of inputs, but it is empty")
    return calls


def quantize(model: Model, quantization: Quantization, examples: Sequence[Call] = ()) -> Model:
    """The error is measured on the examples, or else on the calibration."""
    if quantization.precision == "float32":
        return model
    if (quantization.calibration or quantization.keep_float) and model._engine.precision() in ("int8", "int4"):
        raise ValueError("stillrun: the weights have been rounded already. To calibrate, start from the original model")
    weights = dict(named_weights(model))
    kept = [_C.QuantSpec(weights[name], 32) for name in matching_names(weights, quantization.keep_float)]

    calibration = Calibration(model, quantization.calibration)
    if quantization.calibration and quantization.precision != "bfloat16":
        reduced = calibration.search(quantization.precision, kept)
    else:
        reduced = rounded(model, quantization.precision, kept)
    before, after = model._engine.narrowest_format(), reduced._engine.narrowest_format()
    if before == after != quantization.precision and not (kept or quantization.calibration):
        warnings.warn(
            f"stillrun: the model has no weight that can be rounded to {quantization.precision}", stacklevel=3
        )
    if examples:
        report_error(reduced, quantization, rounding_error(results(reduced, examples), results(model, examples)))
    elif quantization.calibration:
        report_error(reduced, quantization, calibration.error_of(reduced))
    return reduced


def report_error(model: Model, quantization: Quantization, error: float) -> None:
    model._error = error
    finding = (
        f"stillrun: at precision='{quantization.precision}' the results on the examples have an error of {error:.2g}"
    )
    log.info(finding)
    if not error <= USUAL_ERRORS[quantization.precision]:
        cures = (
            "keep_float="
            if quantization.calibration or quantization.precision == "bfloat16"
            else "calibration=, keep_float="
        )
        warnings.warn(f"{finding}, as a share of their norm. Try {cures} or a higher precision.", stacklevel=4)


def named_weights(model: Model) -> list[tuple[str, Tensor]]:
    """By their names in the original. Their elements must not be read."""
    tensors = model._engine.tensors()
    attributes = dict(tensors)
    return next(([(name, attributes[own]) for own, name in names] for names in model._engine.attribute(NAMES)), tensors)


def matching_names(tensors: Mapping[str, Tensor], patterns: Sequence[str]) -> Iterator[str]:
    """A pattern may match a weight's name, or that of any module around it."""
    for pattern in patterns:
        found = [name for name in tensors if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not found:
            modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name, x in tensors.items() if x.dim() > 1))
            some = ", ".join(modules[:3] + ["..."] * (len(modules) > 4) + modules[3:][-1:])
            raise ValueError(f"stillrun: keep_float '{pattern}' matches no module. Those with weights are [{some}]")
        yield from found
