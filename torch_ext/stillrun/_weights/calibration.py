"""Searches for the fastest rounding whose error on the calibration inputs is good."""

import copy
from collections.abc import Sequence
from typing import Any

from stillrun import _C
from stillrun._model import Model
from stillrun._support.call import Call, outcome
from stillrun._support.messages import cause_of
from stillrun._verify.compare import USUAL_ERRORS, rounding_error
from stillrun._weights.choices import Family, families_of
from stillrun._weights.statistics import observe

# On the error of one layer. Four bits meet none.
LAYER_LIMITS = {8: (0.05, 0.03, 0.015), 4: (0.0,)}

# By bits: the error of the whole model at which the search ends, and the most of all weights that go up a precision.
GOOD_ERRORS = {8: 2 / 3 * USUAL_ERRORS["int8"], 4: USUAL_ERRORS["int8"] / 3}
SPARED_SHARES = {8: 1 / 2, 4: 1 / 8}

# Finding what each layer costs takes a run for each, on so many of the inputs.
PROBING_CALLS = 2


def rounded(model: Model, precision: str, specs: Sequence[_C.QuantSpec]) -> Model:
    return Model(model._engine.rebuilt({"precision": precision}, specs), model._layout)


def results(model: Model, calls: Sequence[Call]) -> list[Any]:
    """Each from the model's present state."""
    return [outcome(copy.deepcopy(model), call)["result"] for call in calls]


class Calibration:
    """Real inputs of an unrounded model, with its answers to them."""

    def __init__(self, model: Model, calls: Sequence[Call]) -> None:
        self.model, self.calls = model, calls
        self.expected: list[Any] = []
        for number, call in enumerate(calls):
            try:
                self.expected += results(model, [call])
            except Exception as error:
                cause = cause_of(error)
                raise ValueError(f"stillrun: calibration input {number} does not fit the model: {cause}") from error

    def error_of(self, candidate: Model, count: int | None = None) -> float:
        return rounding_error(results(candidate, self.calls[:count]), self.expected[:count])

    def search(self, precision: str, kept: list[_C.QuantSpec]) -> Model:
        """Gives the rounded model, which knows its error. `kept` are the weights to leave as they are."""
        model, error = self.best(precision, kept)
        model._error = error
        return model

    def best(self, precision: str, kept: list[_C.QuantSpec]) -> tuple[Model, float]:
        if precision == "bfloat16":
            return (only := rounded(self.model, precision, kept)), self.error_of(only)
        bits = 4 if precision == "int4" else 8
        families = families_of(observe(self.model, self.calls), bits)

        def attempt(limit: float, spared: Sequence[Family] = ()) -> tuple[Model, float]:
            specs = [one for family in families for one in family.specs(limit, family in spared)]
            candidate = rounded(self.model, precision, kept + specs)
            return candidate, self.error_of(candidate)

        for limit in LAYER_LIMITS[bits]:
            candidate, error = attempt(limit)
            if error <= GOOD_ERRORS[bits]:
                return candidate, error
        finer, finer_error = attempt(limit, self.costliest(families, kept, bits, error))
        return (finer, finer_error) if finer_error < error else (candidate, error)

    def costliest(self, families: list[Family], kept: list[_C.QuantSpec], bits: int, error: float) -> list[Family]:
        """Those that save the most error for their size, until what is left is good. Squares of errors add up."""
        costs = {
            family: self.error_of(rounded(self.model, "float32", [*kept, *family.specs(0)]), PROBING_CALLS) ** 2
            for family in families
        }
        excess = sum(costs.values()) * (1 - (GOOD_ERRORS[bits] / error) ** 2)
        room = SPARED_SHARES[bits] * sum(family.size for family in families)
        spared = []
        for family in sorted(families, key=lambda family: -costs[family] / family.size):
            if excess > 0 and family.size <= room:
                spared.append(family)
                excess, room = excess - costs[family], room - family.size
        return spared
