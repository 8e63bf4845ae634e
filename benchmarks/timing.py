"""Times calls against each other on a noisy machine."""

import gc
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from time import perf_counter

from benchmarks.runners import Call


@dataclass(frozen=True)
class Timing:
    median_us: float
    spread: float  # half the interquartile range of the rounds, as a share of their median

    @staticmethod
    def of(rounds: Sequence[float]) -> "Timing":
        """From the seconds that each of two or more rounds took."""
        low, median, high = statistics.quantiles(rounds, n=4, method="inclusive")
        return Timing(median * 1e6, (high - low) / 2 / median)


def seconds_per_call(call: Call, count: int) -> float:
    function, args = call
    function(*args)  # the runner before this one has pushed its weights out of the caches
    gc.disable()
    try:
        start = perf_counter()
        for _ in repeat(None, count):
            function(*args)
        return (perf_counter() - start) / count
    finally:
        gc.enable()


def calls_that_fill(call: Call, seconds: float) -> int:
    count = 1
    while (each := seconds_per_call(call, count)) * count < seconds / 4:
        count *= 4
    return max(1, round(seconds / each))


def time_interleaved(calls: Mapping[str, Call], seconds: float, rounds: int) -> dict[str, Timing]:
    """Each round gives every call an equal share of the time, in a new order, so that drift touches all alike."""
    counts = {name: calls_that_fill(call, seconds / rounds / len(calls)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            samples[name].append(seconds_per_call(calls[name], counts[name]))
    return {name: Timing.of(samples[name]) for name in calls}
