"""The options that every way to make a model takes. The engine reads them as text, and calls that its settings."""

from collections.abc import Mapping
from typing import Literal, TypedDict

from stillrun import _C

Precision = Literal["float32", "bfloat16", "int8", "int4"]


class Options(TypedDict, total=False):
    linear: Literal["auto", "blas"]
    precision: Precision | None
    winograd: bool
    debug: bool
    max_plans: int
    max_plan_bytes: int
    max_idle_arena_bytes: int


def settings_of(options: Mapping[str, object]) -> dict[str, str]:
    settings = {
        name: str(value).removeprefix("torch.")
        for name, value in options.items()
        if (name, value) != ("precision", None)
    }
    _C.check_settings(settings)  # before any slow work
    return settings


def without_precision(settings: Mapping[str, str]) -> dict[str, str]:
    """For the model that a rounded one is made from, and measured against."""
    return {name: value for name, value in settings.items() if name != "precision"}
