"""A static runtime for PyTorch inference on the CPU."""

from importlib.metadata import version as _version

from stillrun import _version_check  # noqa: F401  It must run before the extension loads.
from stillrun._bench.harness import Measurement, bench
from stillrun._C import Block, Report, Step
from stillrun._check import check
from stillrun._compare import Difference
from stillrun._compile import compile, load
from stillrun._model import Model, Stats

__version__ = _version("stillrun")
__all__ = [
    "Block",
    "Difference",
    "Measurement",
    "Model",
    "Report",
    "Stats",
    "Step",
    "bench",
    "check",
    "compile",
    "load",
]
