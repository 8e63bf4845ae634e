"""One row of the results: a workload under every runner."""

import random
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from benchmarks.peak import count_flops
from benchmarks.pretrained import PRETRAINED
from benchmarks.runners import BACKENDS, OURS, Runner
from benchmarks.workloads import LARGE, ORDINARY_OF, TENFOLD, build
from stillrun._bench.answers import CHECKED_CALLS, Answer, Failure, answers, flat, require_answers, require_same
from stillrun._bench.rounds import take_turns
from stillrun._bench.timing import Job, calls_that_fill, seconds_per_call

# The other workloads are bound by per-op overhead, so their share of the peak says nothing.
COUNTED = LARGE | TENFOLD | PRETRAINED

# The name under which stillrun at the ordinary batch joins the rounds of a tenfold workload.
ORDINARY = "stillrun at the ordinary batch"

CHANGING_SHAPES = [(batch, length) for batch in range(1, 4) for length in range(2, 42)]
WARM_UP_SHAPE = (4, 42)


@dataclass(frozen=True)
class Timing:
    median_us: float
    spread: float  # half the interquartile range of the rounds, as a share of their median

    @staticmethod
    def of(rounds: list[float] | Failure) -> "Timing | Failure":
        """From the seconds that each of two or more rounds took."""
        if isinstance(rounds, Failure):
            return rounds
        low, median, high = statistics.quantiles(rounds, n=4, method="inclusive")
        return Timing(median * 1e6, (high - low) / 2 / median)


@dataclass(frozen=True)
class Growth:
    """What stillrun's cost at a tenfold batch is compared with."""

    ordinary_time: Timing
    ordinary_arena_bytes: int
    tenfold_arena_bytes: int


@dataclass(frozen=True)
class Row:
    workload: str
    results: dict[str, Timing | Failure]
    flops: int | None = None
    growth: Growth | None = None

    @property
    def times(self) -> dict[str, float]:
        return {name: result.median_us for name, result in self.results.items() if isinstance(result, Timing)}

    @property
    def failures(self) -> dict[str, Failure]:
        return {name: result for name, result in self.results.items() if isinstance(result, Failure)}

    @property
    def best_peer(self) -> str | None:
        """A backend of `torch.compile` pays for Dynamo's guards on each call, so it is compared only with another."""
        return self.fastest(name for name in self.times if name not in OURS and name not in BACKENDS)

    def fastest(self, names: Iterable[str]) -> str | None:
        return min((name for name in names if name in self.times), key=self.times.__getitem__, default=None)

    def ratio(self, above: str | None, below: str) -> float | None:
        """Of two runners' times, if both have one."""
        times = self.times
        return times[above] / times[below] if above in times and below in times else None

    def share_of(self, peak_gflops: float) -> float | None:
        time_us = self.times.get("stillrun")
        return self.flops / time_us / 1e3 / peak_gflops if self.flops and time_us else None

    @property
    def time_growth(self) -> float | None:
        return self.times["stillrun"] / self.growth.ordinary_time.median_us if self.growth else None

    @property
    def arena_growth(self) -> float | None:
        if self.growth is None or self.growth.ordinary_arena_bytes == 0:
            return None
        return self.growth.tenfold_arena_bytes / self.growth.ordinary_arena_bytes


def eager_answer(workload: str) -> Answer:
    return next(answers(Job(*build(workload))))


def checked_job(runner: Runner, workload: str, expected: Answer) -> Job:
    job = runner(*build(workload))  # a copy of its own, which no other runner can have changed
    return require_answers(job, [expected] * CHECKED_CALLS)


def arena_bytes(job: Job) -> int:
    fast: Any = job.function
    return int(fast.explain(*job.args).arena_bytes)


def time_interleaved(jobs: Mapping[str, Job], seconds: float, rounds: int) -> dict[str, Timing | Failure]:
    """Each round gives every job an equal share of the time."""
    counts = {name: calls_that_fill(job, seconds / rounds / len(jobs)) for name, job in jobs.items()}
    times = take_turns(jobs, range(rounds), lambda name: [seconds_per_call(jobs[name], counts[name])])
    return {name: Timing.of(times[name]) for name in jobs}


def measure(
    workload: str, runners: Mapping[str, Runner], seconds: float, rounds: int, announce: Callable[[str], object]
) -> Row:
    """The time of a steady call, for each runner that gives eager's answer."""
    expected = eager_answer(workload)
    jobs: dict[str, Job] = {}
    failures: dict[str, Failure] = {}
    for name, runner in runners.items():
        announce(f"{workload}: preparing {name}")
        try:
            job = checked_job(runner, workload, expected)
            if name == "stillrun" and workload in TENFOLD:
                jobs[ORDINARY] = checked_job(runner, ORDINARY_OF[workload], eager_answer(ORDINARY_OF[workload]))
            jobs[name] = job
        except Exception as error:
            failures[name] = Failure.of(error)

    announce(f"{workload}: timing")
    with torch.inference_mode():
        timings = time_interleaved(jobs, seconds, rounds)
    growth = None
    if isinstance(ordinary := timings.get(ORDINARY), Timing):
        growth = Growth(ordinary, arena_bytes(jobs[ORDINARY]), arena_bytes(jobs["stillrun"]))
    flops = count_flops(*build(workload)) if workload in COUNTED else None
    return Row(workload, {name: failures.get(name) or timings[name] for name in runners}, flops, growth)


def measure_changing_shapes(runners: Mapping[str, Runner], rounds: int) -> Row:
    """The total time of one call of encoder_tiny at each of CHANGING_SHAPES, none of which the runner has seen."""
    model, _ = build("encoder_tiny_s16")
    warm_up = torch.randint(1000, WARM_UP_SHAPE)
    inputs = [torch.randint(1000, shape) for shape in random.Random(0).sample(CHANGING_SHAPES, len(CHANGING_SHAPES))]
    expected: list[Tensor] = [model(tokens) for tokens in inputs]

    def total_seconds(runner: Runner) -> float:
        function, _ = runner(model, (warm_up,))  # anew, so that it remembers no shape from the round before
        with torch.inference_mode():
            function(warm_up)  # work done once for the model, such as packing weights, is no cost of a new shape
            start = perf_counter()
            outputs = [function(tokens) for tokens in inputs]
            seconds = perf_counter() - start
        for output, reference in zip(outputs, expected, strict=True):
            require_same(flat(output), flat(reference), "result")
        return seconds

    totals = take_turns(runners, range(rounds), lambda name: [total_seconds(runners[name])])
    return Row("encoder_tiny", {name: Timing.of(totals[name]) for name in runners})
