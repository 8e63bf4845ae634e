"""Importing the package registers every case."""

from semantics import aliasing_cases, effect_cases, number_cases, structure_cases
from semantics.case import CASES

__all__ = ["CASES", "aliasing_cases", "effect_cases", "number_cases", "structure_cases"]
