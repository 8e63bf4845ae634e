"""A static runtime for PyTorch inference on the CPU."""

from importlib.metadata import version as _version
from typing import TYPE_CHECKING as _TYPE_CHECKING

from stillrun._compat import choose_build  # noqa: F401  It must run before the extension loads.

# isort: split
from stillrun._accelerate import accelerate, refresh, restore, status
from stillrun._accelerate.report import Status
from stillrun._C import Block, Report, Step
from stillrun._compile import compile, load
from stillrun._generate import Generator, GeneratorStats, Stream
from stillrun._model import Model, Stats
from stillrun._verify.check import check
from stillrun._verify.compare import Difference

if _TYPE_CHECKING:
    from stillrun._bench.harness import Measurement, bench

__version__ = _version("stillrun")
__all__ = [
    "Block",
    "Difference",
    "Generator",
    "GeneratorStats",
    "Measurement",
    "Model",
    "Report",
    "Stats",
    "Status",
    "Step",
    "Stream",
    "accelerate",
    "bench",
    "check",
    "compile",
    "load",
    "refresh",
    "restore",
    "status",
]


def __getattr__(name: str) -> object:
    """The harness of benchmarks is imported when it is first asked for."""
    if name not in ("Measurement", "bench"):
        raise AttributeError(f"module 'stillrun' has no attribute '{name}'")
    from stillrun._bench import harness

    return getattr(harness, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
