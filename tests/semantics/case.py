"""The registry of stress cases: each stands for a way in which planned memory or fusion goes wrong.

`CASES[name]()` builds a fresh, seeded `Case`, whose calls are made in order on one compiled model.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Args = tuple[Any, ...]
NAN = float("nan")
INF = float("inf")


class Case(NamedTuple):
    module: nn.Module
    calls: list[Args]


CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    """Register `build` under its own name, seeded and in eval mode."""

    @functools.wraps(build)
    def seeded() -> Case:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module, calls = build()
        return Case(module.eval(), calls)

    assert build.__name__ not in CASES, build.__name__
    CASES[build.__name__] = seeded
    return seeded


def rand(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Normal values of scale 3, so that integer dtypes get more than zeros."""
    values = torch.randn(shape) * 3
    return (values.abs() if dtype == torch.uint8 else values).to(dtype)


def tiled(values: list[Any], dtype: torch.dtype = torch.float32) -> Tensor:
    """`values` repeated to 67 elements: enough for a vector loop and its tail."""
    return torch.tensor(values, dtype=dtype).repeat(67)[:67].clone()


def thrice(make: Callable[[], Args]) -> list[Args]:
    """Three calls, because many runtimes only start reusing memory after the first."""
    return [make() for _ in range(3)]
