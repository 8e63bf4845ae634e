"""What a user asks of precision, and what is reported back."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from stillrun._model import Model
from stillrun._support.call import Call
from stillrun._verify.compare import USUAL_ERRORS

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

    def keeps(self, name: str) -> bool:
        """Whether the weight of that name is to stay as it is."""
        return any(matches(name, pattern) for pattern in self.keep_float)

    def check_patterns(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Refuses a pattern of `keep_float` that matches none of a model's named weights."""
        for pattern in self.keep_float:
            if not any(matches(name, pattern) for name, _ in tensors):
                modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name, x in tensors if x.dim() > 1))
                some = ", ".join(modules[:3] + ["..."] * (len(modules) > 4) + modules[3:][-1:])
                raise ValueError(f"stillrun: keep_float '{pattern}' matches no module. Those with weights are [{some}]")


def matches(name: str, pattern: str) -> bool:
    """A pattern may match a weight's name, or that of any module around it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def calls_of(calibration: Any) -> list[Call]:
    """A list, a generator or a data loader has many sets of inputs, and anything else is one."""
    is_one = isinstance(calibration, Tensor | tuple | Mapping | str) or not hasattr(calibration, "__iter__")
    calls = [Call.of(each) for each in ([calibration] if is_one else calibration)]
    if not calls:
        raise ValueError("stillrun: calibration needs at least one set of inputs, but it is empty")
    return calls


def report_error(model: Model, quantization: Quantization, error: float) -> None:
    """Makes it that of `model.stats()`, and warns if it is unusually large."""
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
