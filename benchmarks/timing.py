"""Times calls in batches, since reading the clock would add much to the smallest workloads."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from time import perf_counter

from stillrun._bench.timing import Job, collector_paused, shuffled_rounds


@dataclass(frozen=True)
class Timing:
    median_us: float
    spread: float  # half the interquartile range of the rounds, as a share of their median

    @staticmethod
    def of(rounds: Sequence[float]) -> "Timing":
        """From the seconds that each of two or more rounds took."""
        low, median, high = statistics.quantiles(rounds, n=4, method="inclusive")
        return Timing(median * 1e6, (high - low) / 2 / median)


def seconds_per_call(job: Job, count: int) -> float:
    function, args = job
    function(*args)  # the runner before this one has pushed its weights out of the caches
    with collector_paused():
        start = perf_counter()
        for _ in repeat(None, count):
            function(*args)
        return (perf_counter() - start) / count


def calls_that_fill(job: Job, seconds: float) -> int:
    count = 1
    while (each := seconds_per_call(job, count)) * count < seconds / 4:
        count *= 4
    return max(1, round(seconds / each))


def time_interleaved(jobs: Mapping[str, Job], seconds: float, rounds: int) -> dict[str, Timing]:
    """Each round gives every job an equal share of the time."""
    counts = {name: calls_that_fill(job, seconds / rounds / len(jobs)) for name, job in jobs.items()}
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for names in shuffled_rounds(jobs, rounds):
        for name in names:
            samples[name].append(seconds_per_call(jobs[name], counts[name]))
    return {name: Timing.of(samples[name]) for name in jobs}
