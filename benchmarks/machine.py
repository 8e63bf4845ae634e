"""What a timing depends on, besides the code."""

import platform
import re
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from benchmarks.peak import peak_gflops

PEAK = "peak GFLOP/s"


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def describe() -> dict[str, Any]:
    installed = {package.name: package.version for package in distributions()}
    return {
        "cpu": cpu_name(),
        "instruction set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        PEAK: peak_gflops(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    } | {name: installed[name] for name in ("stillrun", "onnxruntime", "openvino") if name in installed}
