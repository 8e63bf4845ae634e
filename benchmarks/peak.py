"""The arithmetic that a model needs, and the most that the machine can do."""

import ctypes
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

SOURCE = Path(__file__).resolve().with_suffix(".cpp")
FOLDER = SOURCE.parent.parent / "build"

# A run of a few milliseconds often escapes the machine's other work.
STEPS = 1_000_000
RUNS = 50


def count_flops(model: nn.Module, args: tuple[Tensor, ...]) -> int:
    """In eager's products, convolutions and attention. Winograd needs fewer, so a model can seem to beat the peak."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*args)
    return int(counter.get_total_flops())


@cache
def load_multiply_add() -> Callable[..., int]:
    FOLDER.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=FOLDER) as scratch:  # a kept library could be another CPU's
        library = Path(scratch, "peak.so")
        subprocess.run(["c++", "-O2", "-march=native", "-shared", "-fPIC", SOURCE, "-o", library], check=True)
        function = ctypes.CDLL(str(library)).multiply_add
    function.argtypes = [ctypes.c_int64, ctypes.c_float, ctypes.c_float, ctypes.POINTER(ctypes.c_float)]
    function.restype = ctypes.c_int64
    return function


def core_gflops() -> float:
    multiply_add = load_multiply_add()

    def run() -> float:
        start = perf_counter()
        flops = multiply_add(STEPS, 0.5, 1.0, ctypes.c_float())  # every lane settles at 2, far from slow subnormals
        return flops / (perf_counter() - start) / 1e9

    return max(run() for _ in range(RUNS))


def peak_gflops() -> float:
    """In float32, if every thread has a core of its own."""
    return round(core_gflops() * torch.get_num_threads(), 1)
