"""A first call is measured in a process of its own."""

import gc
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import process_time
from typing import Any

import torch


def prepare() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn"), prepare) as process:
        return process.submit(function, *args).result()


def memory(field: str) -> int:
    gc.collect()
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def seconds_of(function: Callable[..., Any], *args: Any) -> float:
    start = process_time()
    with torch.no_grad():
        function(*args)
    return process_time() - start
